"""The benchmark runs at toy sizes, notices wrong results, and writes its page."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mha import capi

ROOT = Path(__file__).resolve().parent.parent.parent


def bench(*arguments, prologue=""):
    program = f"import runpy, bench\n{prologue}\nrunpy.run_module('bench', run_name='__main__')"
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "MHA_LIBRARY": capi.library()._name, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


def run_tiny(out, *arguments, prologue=""):
    quick = ["--tiny", "--workers=1", "--threads=1", "--repeats=2", "--out", out]
    peers = "--peers=pytorch,unordered,eager,eager-pytorch,16-bit,cublas"  # all but torch.compile
    result = bench(*quick, peers, *arguments, prologue=prologue)
    return result, [json.loads(line) for line in out.read_text().splitlines()]


def test_every_table_runs(tmp_path):
    result, records = run_tiny(tmp_path / "results.jsonl")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len({record["table"] for record in records}) == 18
    for record in records:
        assert all(times["mha"]["us"] > 0 for times in record["times"].values())
        if record["table"] == "dropout":
            for notes in record["notes"].values():
                assert notes["dropped"] == pytest.approx(0.1, abs=0.02)


def test_wrong_results_and_crashes_are_failures(tmp_path):
    sabotage = """
import os, mha.torch
right = mha.torch.scaled_dot_product_attention
def wrong(q, k, v, mask, dropout, causal, **options):
    return os._exit(1) if causal else right(q, k, v, scale=0.26)
mha.torch.scaled_dot_product_attention = wrong
"""
    result, records = run_tiny(tmp_path / "results.jsonl", "attention", prologue=sabotage)
    assert result.returncode == 1 and len(records) == 2
    assert "out is off by" in result.stdout and "the worker died" in result.stdout


def test_saved_results_rewrite_the_page(tmp_path):
    def record(case, ours, peer, notes=None):
        times = {"mha": ours, "cudnn": peer, "flash": 1000}
        return {
            "table": "attention",
            "case": case,
            "dtype": "torch.bfloat16",
            "unit": "TFLOP/s",
            "machine": "A GPU",
            "work": {"forward": 1e9},
            "notes": {name: notes or {} for name in times},
            "times": {"forward": {name: {"us": us, "spread": 0.01} for name, us in times.items()}},
        }

    records = [
        record("a", 1, 1),
        record("a", 10, 80),
        record("b", 20, 10),
        record("c", 1, 9, {"wrong": "?"}),
    ]
    records[2]["times"]["forward"]["cudnn"]["kernels"] = ["pytorch_flash::flash_fwd_kernel"]
    (tmp_path / "saved.jsonl").write_text("\n".join(map(json.dumps, records)))
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- table: attention -->\nstale\n<!-- end -->\nAfter\n")
    bench("--load", tmp_path / "saved.jsonl", "--docs", page)
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("<!-- end -->\nAfter\n")
    assert "stale" not in text
    assert "| a | 10.0 (100) | 80.0 (12.5) cudnn | 8.00 |" in text
    assert "cudnn (ran flash) | **0.50** |" in text and "| c | failed |" in text
    assert "forward 2.00x (worst 0.50x)" in text
    assert "2.00x" in "".join(ElementTree.parse(tmp_path / "page.svg").getroot().itertext())
