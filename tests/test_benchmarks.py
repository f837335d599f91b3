"""The benchmark must keep running. Its times are not checked."""

import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

import official
import simulated
from helpers import ROOT


def test_make_gpu_runs_whole_at_a_tiny_size():
    command = ["make", "--silent", "gpu", "SIZE=tiny", f"GPU_PYTHON='{sys.executable}'", "GPU_READY="]
    own = os.environ | {"MAKEFLAGS": "", "ARGS": ""}  # not those of `make test`
    done = subprocess.run(command, cwd=ROOT, env=own, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [done.stdout.count(text) for text in ("its gradient by", "MFU", "TRL's GRPOTrainer")] == [2, 2, 2]


def test_a_simulated_gpu_gets_one_attention_call_a_layer_and_no_sync_for_each_item_or_token():
    done = CliRunner().invoke(simulated.main, ["--tiny", "--tokens=600", "--gpu=80"], catch_exceptions=False)
    *_, step, sampling = (line.split() for line in done.stdout.strip().splitlines())
    attention, syncs = map(int, step[-2:])
    assert attention in (2, 4, 6) and syncs == attention // 2 + 1  # two layers, in up to three passes
    assert int(sampling[-1]) < simulated.SAMPLED_TOKENS / 4


@pytest.mark.slow
def test_three_billion_weights_fit_at_8000_tokens_with_no_flags():
    printed = CliRunner().invoke(simulated.main, catch_exceptions=False).stdout
    found = re.findall(r"(\d+) GiB +(all weights|LoRA) +[\d,]+ +([\d.]+) +about ([\d.]+)", printed)
    assert [case[:2] for case in found] == [("80", "all weights"), ("24", "LoRA")]
    assert all(0.7 * float(said) < float(peak) <= float(said) < int(gpu) for gpu, _, peak, said in found)


def test_the_redaction_benchmark_runs_on_a_few_values():
    command = [sys.executable, ROOT / "benchmarks/redaction.py", "--count=1", ROOT / "manifests/demo.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Phones: every region" in done.stdout, done.stderr


def test_the_build_benchmark_runs_on_a_few_rows(tmp_path):
    (tmp_path / "bfcl").mkdir()
    for name in ("BFCL_v4_parallel.json", "possible_answer"):
        (tmp_path / "bfcl" / name).symlink_to(official.DATA / name)
    command = [sys.executable, ROOT / "benchmarks/building.py", "--rows=30", "--repeats=1"]
    done = subprocess.run(
        command, env=os.environ | {"CIPR_CACHE": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 3 * 3 + 4 + 10 + 2
