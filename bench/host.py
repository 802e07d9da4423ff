"""The time that the host spends on one attention call, from a C program and from Python.

The problem is tiny and a run of calls is shorter than the launch queue, so the GPU never holds the
host back.
"""

import dataclasses
import functools
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import mha.torch
from bench import ROOT, timing
from bench.case import US, Case, Contenders, Notes, Passes, Trial
from bench.results import BOTH
from mha import capi


def _run_once(contender: str, passes: Passes) -> Notes:
    for call in passes.values():
        call()
    return {}


def _output_of(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(result.stderr)
    return result.stdout


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostTime(Case):
    calls: int = 100

    def shrunk(self) -> "HostTime":
        return dataclasses.replace(self, calls=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromC(HostTime):
    """host_calls.c holds the clock, in a process without Python."""

    new_shapes: bool = False  # no two calls have the same shape; the peer repeats one
    processes: int = 9  # A virtual machine's speed can change by half from one to the next.

    @property
    def name(self) -> str:
        return f"C, {'new shapes' if self.new_shapes else 'one shape'}"

    def shrunk(self) -> "FromC":
        return dataclasses.replace(self, calls=2, processes=2)

    def prepare(self) -> Trial:
        both: Passes = {"forward": list, "backward": list}  # The program checks each status.
        if self.new_shapes:
            return Trial({US: lambda: both, "one shape": lambda: both}, _run_once)
        return Trial({US: lambda: both, "bare launch": lambda: {"forward": list}}, _run_once)

    def time(self, calls: timing.Calls, repeats: int) -> dict[Any, Notes]:
        jobs = [f"{part} {self.name if name == US else name}" for part, name in calls]
        # A round is so short that a few of them would only see the processor wake up.
        lines = self._run_programs(10 * repeats, jobs).splitlines()
        rounds = [[float(word) for word in line.split()] for line in lines]
        return {key: timing.summarize([row[i] for row in rounds]) for i, key in enumerate(calls)}

    def _run_programs(self, rounds: int, jobs: list[str]) -> str:
        library = Path(capi.library()._name).resolve()
        with tempfile.TemporaryDirectory() as folder:
            program = f"{folder}/host_calls"
            flags = ["-std=c11", "-O2", f"-I{ROOT}", f"-Wl,-rpath,{library.parent}", "-o", program]
            subprocess.run(["cc", *flags, ROOT / "bench/host_calls.c", library], check=True)
            command = [program, self.device, str(self.calls), str(rounds), *jobs]
            return "".join(_output_of(command) for _ in range(self.processes))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromPython(HostTime):
    @property
    def name(self) -> str:
        return "Python, one shape"

    def prepare(self) -> Trial:
        contenders: Contenders = {
            name: functools.partial(self._passes, space.scaled_dot_product_attention)
            for name, space in ((US, mha.torch), ("pytorch", functional))
        }
        return Trial(contenders, _run_once)

    def time(self, calls: timing.Calls, repeats: int) -> dict[Any, Notes]:
        drain = torch.cuda.synchronize if self.device == "cuda" else None
        return timing.on_host(calls, repeats, between=drain, count=self.calls)

    def _passes(self, sdpa: Callable[..., Tensor]) -> Passes:
        q, k, v, grad = self.random(4, 1, 2, 128, 64)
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
    return [FromC(table="host"), FromC(table="host", new_shapes=True), FromPython(table="host")]
