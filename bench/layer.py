"""The training layer, beside the same layer in eager PyTorch and under torch.compile."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

import mha.torch
from bench.attention import BACKENDS
from bench.case import US, Case, Notes, Passes, Trial, compiled, require_close
from bench.results import BOTH

_NAMES = ("out", "dx", "dqkv_weight", "dqkv_bias", "dout_weight", "dout_bias", "dgamma", "dbeta")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer(Case):
    """A pre-norm layer. One that is not causal is padded, to between half and all of its length."""

    batch: int
    length: int
    hidden: int
    heads: int
    causal: bool = False
    dropout: float = 0.0
    compile: bool = True

    @property
    def name(self) -> str:
        shape = f"{self.batch}x{self.length}x{self.hidden}, {self.heads} heads"
        dropout = f" dropout {self.dropout}" if self.dropout else ""
        return f"layer {shape} {'causal' if self.causal else 'padded'}{dropout}"

    def shrunk(self) -> "Layer":
        return dataclasses.replace(self, batch=2, length=24, hidden=64, heads=2)

    def prepare(self) -> Trial:
        problem = _Problem(self)
        backends = ["cudnn", "flash" if self.causal else "efficient"]
        backends = ["pytorch"] if self.device == "cpu" else backends
        modes = ["eager", "compile"] if self.compile else ["eager"]
        names = [US, *(f"{mode}-{backend}" for mode in modes for backend in backends)]
        return Trial(
            {name: functools.partial(problem.passes, name) for name in names}, problem.check
        )


def _pytorch_layer(
    case: Layer, dropout: float, backend: str, x: Tensor, keep: Tensor | None, *weights: Tensor
) -> Tensor:
    qkv_weight, qkv_bias, out_weight, out_bias, gamma, beta = weights
    qkv = functional.linear(
        functional.layer_norm(x, [case.hidden], gamma, beta), qkv_weight, qkv_bias
    )
    q, k, v = (t.transpose(1, 2) for t in qkv.unflatten(2, (3, case.heads, -1)).unbind(2))
    mask = None if keep is None else keep[:, None, None]
    with sdpa_kernel(BACKENDS[backend]):
        context = functional.scaled_dot_product_attention(q, k, v, mask, dropout, case.causal)
    out = functional.linear(context.transpose(1, 2).flatten(2), out_weight, out_bias)
    return x + functional.dropout(out, dropout)


@functools.cache
def _compiled_layer() -> Callable[..., Tensor]:
    return compiled(_pytorch_layer)


def _peak_bytes(step: Callable[[], Sequence[Tensor]]) -> int:
    """Autograd's thread lets go of a step's gradients late, which would lower the next one's peak.

    So the results of the step before are kept until the peak has been read.
    """
    earlier = step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    peak = torch.cuda.max_memory_allocated()
    del earlier
    return peak - before


class _Problem:
    def __init__(self, case: Layer) -> None:
        self.case = case
        self.x = case.random(case.batch, case.length, case.hidden, grad=True)
        self.grad = case.random(*self.x.shape)
        self.layer = mha.torch.TrainingLayer(
            case.hidden,
            case.heads,
            attention_dropout=case.dropout,
            output_dropout=case.dropout,
            device=case.device,
            dtype=case.dtype,
        )
        self.weights = list(self.layer.parameters())
        for vector in (weight for weight in self.weights if weight.dim() == 1):
            vector.data += case.random(*vector.shape, scale=0.1)
        lengths = torch.randint(case.length // 2, case.length + 1, (case.batch, 1))
        self.keep = None if case.causal else (torch.arange(case.length) < lengths).to(case.device)

    def _step(self, contender: str, training: bool = True) -> Sequence[Tensor]:
        if contender == US:
            out = self.layer.train(training)(self.x, causal=self.case.causal, key_mask=self.keep)
        else:
            mode, backend = contender.split("-")
            function = _compiled_layer() if mode == "compile" else _pytorch_layer
            dropout = self.case.dropout if training else 0.0
            out = function(self.case, dropout, backend, self.x, self.keep, *self.weights)
        return [out, *torch.autograd.grad(out, [self.x, *self.weights], self.grad)]

    def passes(self, contender: str) -> Passes:
        return {BOTH: lambda: self._step(contender)}

    def check(self, contender: str, passes: Passes) -> Notes:
        """Masks differ, so the results are compared without dropout."""
        passes[BOTH]()
        notes: Notes = {}
        if self.case.device == "cuda":
            notes["peak MB"] = round(_peak_bytes(passes[BOTH]) / 1e6)
        if contender == US:
            reference = "eager-efficient" if self.case.device == "cuda" else "eager-pytorch"
            pairs = zip(_NAMES, self._step(US, False), self._step(reference, False), strict=True)
            notes["error"] = float(f"{max(require_close(*pair) for pair in pairs):.2g}")
        return notes


def cases() -> list[Case]:
    shape = functools.partial(Layer, table="layer")
    long = functools.partial(Layer, table="memory", batch=1, hidden=1024, heads=16, compile=False)
    on_cpu = functools.partial(Layer, table="cpu-layer", device="cpu", dtype=torch.float32)
    return [
        shape(batch=64, length=128, hidden=768, heads=12, dropout=0.1),
        shape(batch=16, length=512, hidden=1024, heads=16, dropout=0.1),
        shape(batch=8, length=1024, hidden=1024, heads=16, causal=True, dropout=0.1),
        shape(batch=4, length=2048, hidden=2048, heads=16, causal=True, dropout=0.1),
        shape(batch=1, length=8192, hidden=4096, heads=32, causal=True),
        long(length=3200, causal=True, dropout=0.1),
        long(length=32000, causal=True, dropout=0.1),
        on_cpu(batch=8, length=128, hidden=768, heads=12, compile=False),
        on_cpu(batch=1, length=1024, hidden=1024, heads=16, causal=True, compile=False),
    ]
