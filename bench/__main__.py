"""Checks mha, then times it beside its peers. Ratios are the best peer's time over ours."""

import argparse
import ast
import dataclasses
import json
import os
import re
import sys
from pathlib import Path

import torch

from bench import ROOT, attention, host, inference, layer, report, results, rows, workers
from bench.case import Case
from mha import capi

SUITES = (attention, layer, rows, inference, host)


def _parse_arguments(tables: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(tables)}; default: all")
    add("--match", metavar="REGEX", default="", help="only the cases whose names match")
    add(
        "--shape",
        action="append",
        type=_own_case,
        default=[],
        metavar="FIELDS",
        help="an attention case of your own: batch=2,length=900,heads=8,dim=64,causal=True",
    )
    add("--peers", type=lambda text: text.split(","), help="such as cudnn,flash; default: all")
    add("--forward", action="store_true", help="leave out attention's backward")
    add("--fp16", action="store_true", help="use fp16 where the default is bf16")
    add("--repeats", type=int, default=15, help="timed rounds of each case (default: 15)")
    add("--workers", type=int, default=min(os.cpu_count() or 1, 12), help="processes to use")
    add("--threads", type=int, default=min(os.cpu_count() or 1, 8), help="threads on the CPU")
    add("--tiny", action="store_true", help="try the code at toy sizes, with or without a GPU")
    add("--out", type=Path, default=ROOT / "build/bench.jsonl", help="results, as JSON lines")
    add("--load", type=Path, nargs="+", metavar="JSONL", help="use saved results; run nothing")
    add("--docs", type=Path, metavar="PAGE", help="rewrite this page's tables and its chart")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(tables):
        parser.error(f"there is no table {', '.join(unknown)}; there are {', '.join(tables)}")
    if options.tiny:
        options.docs = None
    if options.repeats < 2:
        parser.error("--repeats must be 2 or more")
    return options


def _own_case(text: str) -> Case:
    try:
        fields = dict(field.split("=") for field in text.split(","))
        values = {k: v if v.islower() else ast.literal_eval(v) for k, v in fields.items()}
        return attention.Attention(table="own", **values)  # type: ignore[arg-type]
    except (SyntaxError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no list of NAME=VALUE: {error}") from error


def _select(cases: list[Case], options: argparse.Namespace) -> list[Case]:
    if options.tables or options.shape:
        cases = [case for case in cases if case.table in options.tables]
    cases = [case for case in cases if re.search(options.match, case.name)]
    cases += options.shape
    if options.forward:
        cases = [
            dataclasses.replace(case, backward=False)
            if isinstance(case, attention.Attention)
            else case
            for case in cases
        ]
    if options.fp16:
        cases = [
            dataclasses.replace(case, dtype=torch.float16) if case.dtype == torch.bfloat16 else case
            for case in cases
        ]
    has_gpu = torch.cuda.is_available()
    if options.tiny:
        cases = [case if has_gpu else dataclasses.replace(case, device="cpu") for case in cases]
        return list(dict.fromkeys(case.shrunk() for case in cases))
    if not has_gpu and any(case.device == "cuda" for case in cases):
        print("There is no GPU: only the CPU's cases run.", file=sys.stderr)
    return [case for case in cases if has_gpu or case.device == "cpu"]


def _run(cases: list[Case], options: argparse.Namespace) -> list[results.Record]:
    capi.library()  # If it is missing, say so once.
    settings = workers.Settings(options.peers, options.repeats, options.threads)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    records = []
    with options.out.open("w") as out:
        for record in workers.run(cases, settings, options.workers):
            print(json.dumps(record), file=out, flush=True)
            print(results.line(record), flush=True)
            records.append(record)
    return records


def main() -> int:
    cases = [case for suite in SUITES for case in suite.cases()]
    options = _parse_arguments(list(dict.fromkeys(case.table for case in cases)))
    records = results.load(options.load) if options.load else _run(_select(cases, options), options)
    for table, members in results.by_table(records).items():
        print(f"{table}: {', '.join(results.summary(members))}")
    if options.docs:
        report.rewrite(options.docs, records)
    failed = [record for record in records if results.failure(record)]
    for record in failed:
        print(f"FAILED {record['table']} {record['case']}: {results.failure(record)}")
    return 1 if failed or not records else 0


if __name__ == "__main__":
    sys.exit(main())
