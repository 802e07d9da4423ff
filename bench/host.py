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
        calls = ctypes.CDLL(library.name)
    calls.bench_attention_calls.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 6
    calls.bench_bare_launches.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64]
    return calls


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
        else:
            contenders["bare launch"] = self._bare_launches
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
        # A round from C is so short that a few of them would only see the processor wake up.
        repeats *= 20 if self.language == "C" else 1
        return timing.on_host(calls, repeats, between=drain, count=self.calls)

    def _from_c(self, new_shapes: bool) -> Passes:
        ctx, memory = _context(self.device), self.random(9, _ROW_BYTES // self.dtype.itemsize)
        lengths = itertools.cycle(range(_LENGTH, 8 * _LENGTH) if new_shapes else [_LENGTH])

        def run(backward: bool) -> Sequence[Tensor]:
            shapes = (self.calls, _LENGTH, new_shapes, next(lengths))
            calls = _c_calls().bench_attention_calls
            capi.check(ctx, calls(ctx, memory.data_ptr(), _ROW_BYTES, *shapes, backward))
            return []

        if self.device == "cuda":
            stream = torch.cuda.current_stream().cuda_stream
            capi.check(ctx, capi.mha_context_set_stream(ctx, stream))
        return {"forward": lambda: run(False), "backward": lambda: run(True)}

    def _bare_launches(self) -> Passes:
        ctx, state = _context(self.device), torch.zeros(2, dtype=torch.int64, device=self.device)

        def run() -> Sequence[Tensor]:
            capi.check(ctx, _c_calls().bench_bare_launches(ctx, state.data_ptr(), self.calls))
            return []

        return {"forward": run}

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
