"""Decoding from a cache, and the linear layer with 4-bit weights."""

import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

import mha.torch
from bench import timing
from bench.attention import BACKENDS
from bench.case import US, Case, Contenders, Notes, Passes, Trial, require_close

_PAGE_SIZE = 16
# A 4-bit product takes no longer than starting a graph, so one graph holds a run of them, as in a
# model. Each has its own weight, which is therefore not in L2.
_LAYERS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode(Case):
    """One query a sequence. The peers read a contiguous cache, whichever we read."""

    batch: int
    length: int
    kv_heads: int
    heads: int = 32
    dim: int = 128
    paged: bool = True  # with shuffled pages; otherwise we read the very cache that they do
    eight_bits: bool = False  # with a scale for each token and head; the peer is our 16-bit cache

    unit = "TB/s"

    @property
    def name(self) -> str:
        shape = f"{self.batch}x{self.length}x{self.heads}/{self.kv_heads}x{self.dim}"
        return f"{shape}, {self.work()['forward'] / 2**20:.0f} MB"

    def shrunk(self) -> "Decode":
        return dataclasses.replace(self, batch=2, length=48, heads=4, kv_heads=2)

    def work(self) -> dict[str, float]:
        """The bytes of the cache. For 8 bits, those of the 16-bit cache that it stands for."""
        elements = 2 * self.batch * self.length * self.kv_heads * self.dim
        return {"forward": elements * self.dtype.itemsize}

    def prepare(self) -> Trial:
        q = self.random(self.batch, self.heads, 1, self.dim)
        k, v = self.random(2, self.batch, self.kv_heads, self.length, self.dim)

        def ours(dtype: torch.dtype) -> Passes:
            cache = self._our_cache(k.transpose(1, 2), v.transpose(1, 2), dtype)
            return {"forward": lambda: [cache.attend(q.transpose(1, 2)).transpose(1, 2)]}

        def theirs(backend: str) -> Passes:
            sdpa = sdpa_kernel(BACKENDS[backend])(functional.scaled_dot_product_attention)
            return {"forward": lambda: [sdpa(q, k, v, enable_gqa=True)]}

        def check(contender: str, passes: Passes) -> Notes:
            # One key head of every sequence.
            group = self.heads // self.kv_heads
            scores = q[:, -group:, 0].float() @ k[:, -1].float().mT / self.dim**0.5
            exact = scores.softmax(-1) @ v[:, -1].float()
            limit = 0.03 if self.eight_bits and contender == US else None
            require_close("out", passes["forward"]()[0][:, -group:, 0], exact, limit)
            return {}

        contenders: Contenders = {US: lambda: ours(torch.int8 if self.eight_bits else self.dtype)}
        if self.eight_bits:
            contenders["16-bit"] = lambda: ours(self.dtype)
        else:
            peers = ("cudnn", "flash") if self.device == "cuda" else ("pytorch",)
            contenders |= {peer: functools.partial(theirs, peer) for peer in peers}
        return Trial(contenders, check)

    def _our_cache(self, k: Tensor, v: Tensor, dtype: torch.dtype) -> mha.torch.KVCache:
        if not self.paged:
            lengths = torch.full((self.batch,), self.length, dtype=torch.int32, device=self.device)
            return mha.torch.KVCache(k, v, lengths)
        cache = mha.torch.KVCache.allocate(
            *(self.batch, self.length, self.kv_heads, self.dim),
            page_size=_PAGE_SIZE,
            dtype=dtype,
            device=self.device,
        )
        order = torch.randperm(len(cache.k), dtype=torch.int32, device=self.device)
        cache.page_ids = order.view(self.batch, -1)
        cache.append(k, v)
        cache.lengths += self.length
        return cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class FourBits(Case):
    """W4A16 with groups of 128, beside cuBLAS on the dequantised weight."""

    rows: int
    inputs: int
    outputs: int
    dtype: torch.dtype = torch.float16

    @property
    def name(self) -> str:
        return f"{self.rows} rows, {self.inputs} to {self.outputs}"

    def shrunk(self) -> "FourBits":
        return dataclasses.replace(self, rows=3, inputs=256, outputs=48)

    def time(self, calls: timing.Calls, repeats: int) -> dict[Any, Notes]:
        times = super().time(calls, repeats)
        return {key: {**run, "us": round(run["us"] / _LAYERS, 2)} for key, run in times.items()}

    def prepare(self) -> Trial:
        x = self.random(self.rows, self.inputs)
        weights = self.random(_LAYERS, self.outputs, self.inputs, scale=0.02)
        packed = [mha.torch.QuantizedWeight.quantize(weight) for weight in weights]
        dense = [weight.dequantize() for weight in packed]

        def check(contender: str, passes: Passes) -> Notes:
            require_close("out", passes["forward"]()[-1], x.float() @ dense[-1].float().T)
            return {}

        contenders: Contenders = {
            US: lambda: {"forward": lambda: [mha.torch.quantized_linear(x, w) for w in packed]},
            "cublas": lambda: {"forward": lambda: [functional.linear(x, w) for w in dense]},
        }
        return Trial(contenders, check)


def cases() -> list[Case]:
    caches = list(
        itertools.product((8, 32), [(1, 4096), (1, 131072), (16, 4096), (64, 4096), (256, 1024)])
    )
    llama_7b = [(4096, 12288), (4096, 4096), (4096, 22016), (11008, 4096)]
    return [
        *(Decode(table="decode", batch=b, length=n, kv_heads=h) for h, (b, n) in caches),
        *(
            Decode(table="decode-contiguous", batch=b, length=n, kv_heads=h, paged=False)
            for h, (b, n) in caches
        ),
        *(
            Decode(table="decode-8bit", batch=b, length=n, kv_heads=h, eight_bits=True)
            for h, (b, n) in caches
            if b * n > 4096
        ),
        *(
            FourBits(table=table, rows=rows, inputs=inputs, outputs=outputs)
            for table, sizes in (("w4a16", (1, 8, 16)), ("w4a16-large", (64, 256, 512, 4096)))
            for rows, (inputs, outputs) in itertools.product(sizes, llama_7b)
        ),
    ]
