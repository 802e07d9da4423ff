"""Runs cases in two phases, in several processes.

Most of the time goes to compiling cuDNN's plans and torch.compile's kernels, which stay with the
process that made them. So all workers first check their cases side by side, which warms them, and
then take turns on an otherwise idle machine to time them.
"""

import dataclasses
import gc
import multiprocessing
import platform
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from bench.case import CEILING, US, Case, Notes, WrongResultError
from bench.results import Record


@dataclasses.dataclass(frozen=True)
class Settings:
    peers: list[str] | None  # None is all
    repeats: int
    threads: int


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:240]


def _machine(case: Case, settings: Settings) -> str:
    if case.device == "cuda":
        cudnn = torch.backends.cudnn.version()
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {cudnn}"
    with open("/proc/cpuinfo") as lines:
        names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.machine()
    return f"{cpu}, {settings.threads} threads, PyTorch {torch.__version__}"


def _check(case: Case, settings: Settings) -> Record:
    trial = case.prepare()
    notes: dict[str, Notes] = {}
    for name, build in trial.contenders.items():
        if settings.peers is not None and name not in (US, CEILING, *settings.peers):
            continue
        try:
            passes = build()
            notes[name] = {} if name == CEILING else trial.check(name, passes)
        except WrongResultError as error:
            notes[name] = {"wrong": str(error)}
        except RuntimeError as error:
            notes[name] = {"refused": _first_line(error)}
    return {"machine": _machine(case, settings), "notes": notes}


def _time(case: Case, settings: Settings, names: list[str]) -> Record:
    contenders = case.prepare().contenders
    calls = {(part, name): call for name in names for part, call in contenders[name]().items()}
    calls = dict(sorted(calls.items(), key=lambda item: item[0][0], reverse=True))
    times: dict[str, Record] = {}
    for (part, name), result in case.time(calls, settings.repeats).items():
        times.setdefault(part, {})[name] = result
    return {"times": times}


def _serve(pipe: Connection, cases: list[Case], settings: Settings) -> None:
    """Answers (index, None) with a check and (index, contenders) with times."""
    warnings.simplefilter("ignore")  # Back ends explain their refusals at length.
    gc.freeze()  # Collections then skip PyTorch's own objects, and are quick.
    torch.set_num_threads(settings.threads)
    on_gpu = any(case.device == "cuda" for case in cases)
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())
    while True:
        index, names = pipe.recv()
        case = cases[index]
        torch.manual_seed(index)
        try:
            answer = _check(case, settings) if names is None else _time(case, settings, names)
        except Exception as error:
            answer = {"error": _first_line(error)}
        gc.collect()
        if on_gpu:
            torch.cuda.synchronize()  # After a fault in a kernel, this ends the worker.
            torch.cuda.empty_cache()
        pipe.send(answer)


class _Worker:
    def __init__(self, cases: list[Case], settings: Settings) -> None:
        forking = multiprocessing.get_context("fork")
        self.pipe, theirs = forking.Pipe()
        self.process = forking.Process(target=_serve, args=(theirs, cases, settings))
        self.process.start()
        theirs.close()
        self.alive = True

    def answer(self) -> Record:
        try:
            record: Record = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.alive = False
            return {"error": "the worker died"}
        return record


def _check_all(indices: list[int], workers: list[_Worker]) -> dict[int, tuple[_Worker, Record]]:
    waiting, idle = list(indices), list(workers)
    busy: dict[Any, tuple[_Worker, int]] = {}
    checked = {}
    while busy or (waiting and idle):
        while waiting and idle:
            worker, index = idle.pop(), waiting.pop()
            worker.pipe.send((index, None))
            busy[worker.pipe] = (worker, index)
        for pipe in wait(list(busy)):
            worker, index = busy.pop(pipe)
            checked[index] = (worker, worker.answer())
            if worker.alive:
                idle.append(worker)
    return checked


def _worth_timing(notes: dict[str, Notes]) -> list[str]:
    """Our own wrong result is timed for the console, as a help in tuning, but reaches no table."""
    return [
        name
        for name, own in notes.items()
        if "refused" not in own and (name == US or "wrong" not in own)
    ]


def run(cases: list[Case], settings: Settings, worker_count: int) -> Iterator[Record]:
    """Yields a record for each case. What a dead worker had left goes to a fresh one."""
    pending = list(range(len(cases)))
    while pending:
        workers = [_Worker(cases, settings) for _ in range(min(worker_count, len(pending)))]
        try:
            for index, (worker, record) in sorted(_check_all(pending, workers).items()):
                if "error" not in record:
                    if not worker.alive:
                        continue
                    worker.pipe.send((index, _worth_timing(record["notes"])))
                    record |= worker.answer()
                pending.remove(index)
                case = cases[index]
                yield {
                    "table": case.table,
                    "case": case.name,
                    "dtype": str(case.dtype),
                    "unit": case.unit,
                    "work": case.work(),
                    **record,
                }
        finally:
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.join()
