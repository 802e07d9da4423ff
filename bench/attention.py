"""Attention, forward and backward apart, beside PyTorch's fused back ends."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import mha.torch
from bench.case import (
    US,
    Case,
    Notes,
    Passes,
    Trial,
    WrongResultError,
    differentiated,
    require_accurate,
    require_close,
)

BACKENDS: dict[str, SDPBackend | list[SDPBackend]] = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "pytorch": [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH],  # the CPU's default
}
UNORDERED = "unordered"  # ourselves without `deterministic`

_NAMES = ("out", "dq", "dk", "dv", "dbias")
_SEED = 1234


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Case):
    """Attention over [batch, length, heads, dim] in memory, as a model's projection has it."""

    batch: int
    length: int
    heads: int
    dim: int
    kv_heads: int = 0
    keys: int = 0  # of plain cross-attention; `length` then counts the queries
    causal: bool = False
    dropout: float = 0.0
    window: int = 0
    packed: bool = False  # lengths from an eighth of `length` up
    padded: bool = False  # the same lengths, by a [batch, 1, 1, keys] mask
    bias: str = ""  # [1, heads, length, length], "fixed" or "learned"
    deterministic: bool = False
    family: str = "auto"
    backward: bool = True
    peers: tuple[str, ...] = ("cudnn", "flash")

    @property
    def name(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        features = {
            "causal": self.causal,
            f"dropout {self.dropout}": self.dropout,
            f"window {self.window}": self.window,
            "packed": self.packed,
            "padded": self.padded,
            f"{self.bias} bias": self.bias,
            "fp32": self.dtype == torch.float32,
        }
        tokens = f"{self.length}/{self.keys}" if self.keys else self.length
        shape = f"{self.batch}x{tokens}x{heads}x{self.dim}"
        return " ".join([shape, *(text for text, on in features.items() if on)])

    def shrunk(self) -> "Attention":
        return dataclasses.replace(
            self,
            batch=2,
            length=72,
            heads=4,
            dim=16,
            kv_heads=min(self.kv_heads, 2),
            keys=min(self.keys, 40),
            window=min(self.window, 9),
            family="auto" if self.device == "cpu" else self.family,
        )

    @property
    def lengths(self) -> list[int]:
        if not (self.packed or self.padded):
            return [self.length] * self.batch
        draw = random.Random(_SEED).randint
        return [self.length] + [draw(self.length // 8, self.length) for _ in range(self.batch - 1)]

    def work(self) -> dict[str, float]:
        """Four operations for each visible score and element of a head; 2.5 times in backward."""
        scores = 0.0
        for keys in self.lengths:
            hidden = max(keys - self.window, 0) if self.window else 0
            queries = self.length if self.padded else keys
            scores += queries * (self.keys or keys) - (keys**2 + hidden**2) / 2 * self.causal
        forward = 4 * scores * self.heads * self.dim
        return {"forward": forward, "backward": 2.5 * forward}

    def prepare(self) -> Trial:
        problem = _Problem(self)
        peers = self.peers
        if self.device == "cpu":
            peers = tuple(dict.fromkeys(p if p == UNORDERED else "pytorch" for p in peers))
        contenders = {name: functools.partial(problem.passes, name) for name in (*peers, US)}
        return Trial(dict(contenders), problem.check)


class _Problem:
    def __init__(self, case: Attention) -> None:
        self.case = case
        self.starts = [0, *itertools.accumulate(case.lengths)]
        rows = (self.starts[-1],) if case.packed else (case.batch, case.length)
        self.kv_heads = case.kv_heads or case.heads
        key_rows = (case.batch, case.keys) if case.keys else rows
        self.inputs = [
            case.random(*rows, case.heads, case.dim, grad=True),
            *(case.random(*key_rows, self.kv_heads, case.dim, grad=True) for _ in "kv"),
        ]
        if case.bias:
            shape = (1, case.heads, case.length, case.length)
            self.inputs.append(case.random(*shape, grad=case.bias == "learned"))
        self.grad = case.random(*rows, case.heads, case.dim)
        self.offsets = torch.tensor(self.starts, dtype=torch.int32, device=case.device)
        keep = torch.arange(case.length, device=case.device) < self.offsets.diff()[:, None]
        self.mask = keep[:, None, None] if case.padded else None
        self.checked: Sequence[Tensor] = ()  # the results of the first peer that passed

    def passes(self, contender: str) -> Passes:
        passes = differentiated(self._function(contender), self.inputs, self.grad)
        return passes if self.case.backward else {"forward": passes["forward"]}

    def _function(self, contender: str) -> Callable[..., Tensor]:
        case = self.case
        if contender in (US, UNORDERED):
            if case.packed or case.window or case.deterministic:
                return functools.partial(self._ours, case.deterministic and contender == US)
            ours = functools.partial(mha.torch.scaled_dot_product_attention, family=case.family)  # type: ignore[arg-type]
            return functools.partial(self._through_sdpa, ours)
        if case.packed or case.window:
            # PyTorch 2.11's private operator for packed sequences on cuDNN fails our check.
            if contender != "flash":
                raise NotImplementedError(f"{contender} has no packed sequences or windows")
            return self._through_flash
        theirs = sdpa_kernel(BACKENDS[contender])(functional.scaled_dot_product_attention)
        return functools.partial(self._through_sdpa, theirs)

    def _through_sdpa(
        self, sdpa: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *bias: Tensor
    ) -> Tensor:
        case = self.case
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mask = bias[0] if bias else self.mask
        out = sdpa(q, k, v, mask, case.dropout, case.causal, enable_gqa=case.kv_heads > 0)
        return out.transpose(1, 2)

    def _ours(self, deterministic: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        case = self.case
        offsets, longest = (self.offsets, case.length) if case.packed else (None, 0)
        return mha.torch.attention(
            *(q, k, v),
            causal=case.causal,
            window_left=case.window,
            query_offsets=offsets,
            key_offsets=offsets,
            max_query_length=longest,
            max_key_length=longest,
            dropout=case.dropout,
            deterministic=deterministic,
            family=case.family,
        )

    def _through_flash(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Packed sequences and windows, which scaled_dot_product_attention does not offer."""
        case = self.case
        offsets = self.offsets if case.packed else None
        window = {"window_size_left": case.window - 1, "window_size_right": 0}
        out: Tensor = torch.ops.aten._flash_attention_forward(
            *(q, k, v, offsets, offsets, case.length, case.length),
            *(case.dropout, case.causal, False),
            **(window if case.window else {}),
        )[0]
        return out

    def check(self, contender: str, passes: Passes) -> Notes:
        torch.manual_seed(_SEED)
        with mha.torch.explain() as choices:
            passes = self.passes(contender)
            grads = passes["backward"]() if self.case.backward else []
        torch.manual_seed(_SEED)
        results = [passes["forward"]()[0].detach(), *grads]
        notes: Notes = {"family": "/".join(choice.family for choice in choices)} if choices else {}
        if not all(bool(result.isfinite().all()) for result in results):
            raise WrongResultError("a result is not finite")

        if self.case.dropout:
            notes["dropped"] = self._dropout_rate(contender)
        if contender == US or not self.case.dropout:  # A peer's dropout mask is its secret.
            self._check_sample(results, strict=contender == US)
        if not self.case.dropout:
            for name, result, other in zip(_NAMES, results, self.checked, strict=False):
                require_close(f"{name}, beside a peer's,", result, other)
            self.checked = self.checked or results
        return notes

    def _dropout_rate(self, contender: str) -> float:
        """With q = 0 and unit vectors as the first values, out shows which of them were dropped."""
        q, k, v = (torch.zeros_like(tensor) for tensor in self.inputs[:3])
        count = min(self.case.dim, self.case.length // 2)
        v[:, :count, :, :count] = torch.eye(count, device=v.device)[:, None]
        out = self._function(contender)(q.requires_grad_(), k, v, *self.inputs[3:])
        return round((out[:, count:, :, :count] == 0).float().mean().item(), 5)

    def _sample(self, tensor: Tensor) -> Tensor:
        """The last sequence and the last key head's heads, as [heads, length, dim]."""
        rows = tensor.detach()[self.starts[-2] :] if self.case.packed else tensor.detach()[-1]
        return rows[:, -(rows.shape[1] // self.kv_heads) :].transpose(0, 1)

    def _check_sample(self, results: Sequence[Tensor], strict: bool) -> None:
        exact = self._naive(torch.float32 if self.case.dtype != torch.float32 else torch.float64)
        naive = self._naive(self.case.dtype) if strict else exact
        for i, result in enumerate(results[:4]):
            if strict:
                require_accurate(_NAMES[i], self._sample(result), exact[i], naive[i], 3 if i else 2)
            else:
                require_close(_NAMES[i], self._sample(result), exact[i])

    def _naive(self, dtype: torch.dtype) -> list[Tensor]:
        case = self.case
        q, k, v = (self._sample(t).to(dtype).requires_grad_() for t in self.inputs[:3])
        heads = len(q)
        scores = q @ k.mT / math.sqrt(case.dim)
        if case.bias:
            scores = scores + self.inputs[3].detach()[0, -heads:].to(dtype)
        visible = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device)
        visible[:, case.keys or case.lengths[-1] :] = False
        visible = visible.tril() if case.causal else visible
        visible = visible.triu(1 - case.window) if case.window else visible
        weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
        if case.dropout:
            torch.manual_seed(_SEED)
            keep = mha.torch.attention_dropout_mask(
                (1, *weights.shape),
                case.dropout,
                device=q.device,
                batch_offset=case.batch - 1,
                head_offset=case.heads - heads,
            )
            weights = weights * keep[0] / (1 - case.dropout)
        out = weights @ v
        return [
            out.detach(),
            *torch.autograd.grad(out, (q, k, v), self._sample(self.grad).to(dtype)),
        ]


def _grid(table: str, dims: Sequence[int] = (64, 128), **features: object) -> list[Attention]:
    """16,384 tokens a batch, and heads * dim = 2048."""
    return [
        Attention(
            table=table,
            batch=16384 // length,
            length=length,
            heads=2048 // dim,
            dim=dim,
            causal=causal,
            **features,  # type: ignore[arg-type]
        )
        for dim, causal, length in itertools.product(dims, (False, True), (512, 2048, 8192))
    ]


def _models() -> list[Attention]:
    shape = functools.partial(Attention, table="models")
    return [
        shape(batch=64, length=197, heads=12, dim=64),  # ViT-B/16
        shape(batch=32, length=577, heads=16, dim=64),  # CLIP ViT-L/14 at 336 pixels
        shape(batch=16, length=1500, heads=20, dim=64),  # Whisper's encoder
        shape(batch=16, length=729, heads=16, dim=72),  # SigLIP
        shape(batch=16, length=1024, heads=16, dim=72),  # DiT-XL/2 at 512 pixels
        shape(batch=64, length=257, heads=16, dim=80),  # ViT-H/14
        shape(batch=4, length=2048, heads=32, dim=80, causal=True),  # Phi-2
        shape(batch=2, length=4096, heads=32, dim=96, causal=True),  # Phi-3
        shape(batch=2, length=4096, heads=32, kv_heads=8, dim=128, causal=True),  # Llama 3
        shape(batch=4, length=2048, heads=28, kv_heads=4, dim=128, causal=True),  # Qwen2
        shape(batch=1, length=1000, heads=32, kv_heads=8, dim=128, causal=True),  # one prompt
        shape(batch=1, length=512, heads=12, dim=64),  # BERT, one request
        shape(batch=8, length=4096, keys=77, heads=10, dim=64),  # SDXL, onto the text
        shape(batch=1, length=64, keys=8192, heads=16, dim=128),  # a chunk after a long history
        shape(batch=16, length=2048, heads=16, dim=128, causal=True, packed=True),
        shape(batch=64, length=512, heads=32, dim=64, packed=True),
    ]


def _features() -> list[Attention]:
    shape = functools.partial(Attention, table="features")
    masked = ("cudnn", "efficient")
    return [
        shape(batch=2, length=8192, heads=16, dim=128, causal=True, window=1024, peers=("flash",)),
        shape(batch=2, length=8192, heads=32, dim=64, causal=True, window=256, peers=("flash",)),
        shape(batch=8, length=2048, heads=16, kv_heads=1, dim=128, causal=True),
        shape(batch=32, length=512, heads=16, dim=64, padded=True, peers=masked),
        # With dropout, "efficient" cannot capture a backward alone: its seed is on the host.
        shape(batch=32, length=512, heads=16, dim=64, padded=True, dropout=0.1, peers=("cudnn",)),
        shape(batch=8, length=2048, heads=16, dim=128, dropout=0.125),
        shape(batch=16, length=1024, heads=16, dim=64, bias="fixed", peers=masked),
        shape(batch=4, length=2048, heads=16, dim=128, bias="fixed", peers=masked),
        shape(batch=16, length=1024, heads=16, dim=64, bias="learned", peers=masked),
        shape(batch=4, length=2048, heads=16, dim=128, bias="learned", peers=masked),
        shape(batch=2, length=2048, heads=16, dim=64, dtype=torch.float32, peers=("efficient",)),
    ]


def _on_cpu() -> list[Attention]:
    shape = functools.partial(Attention, table="cpu", device="cpu", dtype=torch.float32)
    return [
        shape(batch=8, length=128, heads=12, dim=64),
        shape(batch=2, length=577, heads=16, dim=64),
        shape(batch=1, length=1024, heads=16, dim=64, causal=True),
        shape(batch=1, length=2048, heads=8, dim=128, causal=True),
    ]


def cases() -> list[Case]:
    return [
        *_grid("attention"),
        *_grid("dropout", dropout=0.1),
        *_grid("wide", dims=[256]),
        *_models(),
        *_features(),
        *_grid("deterministic", deterministic=True, peers=(UNORDERED,)),
        *_grid("portable", family="portable", peers=("flash",)),
        *_on_cpu(),
    ]
