"""The time that the host spends on one attention call, from C and from Python.

The problem is tiny and a run of calls is shorter than the launch queue, so the GPU never holds the
host back.
"""

import ctypes
import dataclasses
import functools
import itertools
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import mha.torch
from bench import ROOT, timing
from bench.case import US, Case, Contenders, Notes, Passes, Trial
from bench.results import BOTH
from mha import capi

_LENGTH = 128
_ROW_BYTES = 1 << 20


@functools.cache
def _c_calls() -> Any:
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        sources = [str(ROOT / "bench/host_calls.c"), capi.library()._name]
        flags = ["-std=c11", "-O2", "-shared", "-fPIC", f"-I{ROOT}"]
        subprocess.run(["cc", *flags, *sources, "-o", library.name], check=True)
        function = ctypes.CDLL(library.name).bench_attention_calls
    function.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 6
    return function


@functools.cache
def _context(device: str) -> int:
    return capi.create_context(device=capi.MHA_DEVICE_CUDA if device == "cuda" else 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostTime(Case):
    language: str
    new_shapes: bool = False  # no two calls have the same shape; the peer repeats one
    calls: int = 100

    @property
    def name(self) -> str:
        return f"{self.language}, {'new shapes' if self.new_shapes else 'one shape'}"

    def shrunk(self) -> "HostTime":
        return dataclasses.replace(self, calls=2)

    def prepare(self) -> Trial:
        contenders: Contenders = {US: lambda: self._from_c(self.new_shapes)}
        if self.new_shapes:
            contenders["one shape"] = lambda: self._from_c(False)
        if self.language == "Python":
            contenders = {
                name: functools.partial(self._from_python, space.scaled_dot_product_attention)
                for name, space in ((US, mha.torch), ("pytorch", functional))
            }

        def check(contender: str, passes: Passes) -> Notes:
            for call in passes.values():
                call()
            return {}

        return Trial(contenders, check)

    def time(self, calls: timing.Calls, repeats: int) -> dict[Any, Notes]:
        drain = torch.cuda.synchronize if self.device == "cuda" else None
        return timing.on_host(calls, repeats, between=drain, count=self.calls)

    def _from_c(self, new_shapes: bool) -> Passes:
        ctx, memory = _context(self.device), self.random(9, _ROW_BYTES // self.dtype.itemsize)
        lengths = itertools.cycle(range(_LENGTH, 8 * _LENGTH) if new_shapes else [_LENGTH])

        def run(backward: bool) -> Sequence[Tensor]:
            shapes = (self.calls, _LENGTH, new_shapes, next(lengths))
            capi.check(ctx, _c_calls()(ctx, memory.data_ptr(), _ROW_BYTES, *shapes, backward))
            return []

        if self.device == "cuda":
            stream = torch.cuda.current_stream().cuda_stream
            capi.check(ctx, capi.mha_context_set_stream(ctx, stream))
        return {"forward": lambda: run(False), "backward": lambda: run(True)}

    def _from_python(self, sdpa: Callable[..., Tensor]) -> Passes:
        q, k, v, grad = self.random(4, 1, 2, _LENGTH, 64)
        leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]

        def infer() -> Sequence[Tensor]:
            for _ in range(self.calls):
                sdpa(q, k, v, is_causal=True)
            return []

        def train() -> Sequence[Tensor]:
            for _ in range(self.calls):
                torch.autograd.grad(sdpa(*leaves, is_causal=True), leaves, grad)
            return []

        return {"forward": infer, BOTH: train}


def cases() -> list[Case]:
    return [
        HostTime(table="host", language="C"),
        HostTime(table="host", language="C", new_shapes=True),
        HostTime(table="host", language="Python"),
    ]
