"""Several processes, kills, LoRA, trackers and the Hub."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import yaml
from click.testing import CliRunner
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

import forked
import hub_stub
import tiny
from cipr.core import CiprError
from cipr.pipeline import build
from cipr.policy.engine import LocalEngine
from cipr.trainer import Policy, Recipe, Sampling, cli, train
from cipr.trainer.data import Pairs
from cipr.trainer.learner import Learner
from cipr.trainer.loader import mapped_ahead
from cipr.trainer.recipe import load_recipe
from helpers import DEMO, ROOT, build_records, contents, read_jsonl, record
from simulated import Allocations

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
needs_two_gpus = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    data = build(ROOT / "manifests/demo.yaml", folder / "data").folder
    return {
        "data": str(data),
        "model": tiny.save(folder / "model"),
        "batch_size": 3,
        "max_steps": 2,
        "validation_size": 3,
    }


def written(folder, settings):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return str(folder / "recipe.yaml")


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def launch(folder, settings, config, on_gpus):
    options = [f"--config_file={ROOT}/manifests/accelerate/{config}.yaml", "--num_processes=2"]
    options += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    command = [Path(sys.executable).with_name("accelerate"), "launch", *options, "-m", "cipr.trainer"]
    return subprocess.run(
        [*command, written(folder, settings)],
        env=os.environ | LOOPBACK | ({} if on_gpus else NO_GPU),
        capture_output=True,
        text=True,
        timeout=400,
    )


def fork_two(folder, settings, config):
    """What `launch` does on a CPU, without importing torch three times."""
    shared = os.environ | LOOPBACK | NO_GPU | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "ACCELERATE_USE_FSDP": str(config == "fsdp")}
    command = ["cipr-train", written(folder, settings)]
    with ThreadPoolExecutor() as pool:
        main, other = pool.map(
            lambda rank: forked.run(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}), "01"
        )
    status = main.returncode or other.returncode
    return subprocess.CompletedProcess(
        command, status, main.stdout + other.stdout, main.stderr + other.stderr
    )


def weights(folder):
    return torch.cat(
        [tensor.flatten() for _, tensor in sorted(load_file(Path(folder) / "model.safetensors").items())]
    )


def assert_same_run(one, other, start):
    for log in ("metrics.jsonl", "validation.jsonl"):
        for ours, theirs in zip(
            *(read_jsonl(f / log) if (f / log).exists() else [] for f in (one, other)), strict=True
        ):
            assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=2e-3, abs=1e-5)
    moved = weights(one) - weights(start)
    assert (weights(other) - weights(one)).norm() < 0.01 * moved.norm()


@pytest.mark.parametrize("on_gpus", [False, pytest.param(True, marks=needs_two_gpus)])
@pytest.mark.parametrize(
    ("config", "algorithm"), [("ddp", "sft"), ("ddp", "grpo"), ("fsdp", "sft"), ("fsdp", "grpo")]
)
def test_two_processes_give_the_update_of_one(sft, toy, tmp_path, config, algorithm, on_gpus):
    """Shares are uneven. In GRPO's last minibatch one is empty, and only one rollout is rescored."""
    extra = {"minibatch_size": 3, "rescoring_sample": 1, "reference_weight": 0.1, "lora_rank": 2}
    settings = (sft if algorithm == "sft" else toy | extra) | {"learning_rate": 1e-3, "precision": "fp32"}
    train(Recipe(**settings, out=str(tmp_path / "one")))
    run = tmp_path, settings | {"out": "two", "micro_batch_tokens": 1, "gradient_checkpointing": True}, config
    done = launch(*run, on_gpus) if on_gpus or algorithm == "sft" else fork_two(*run)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("Trained 2 steps"), "with FSDP" in done.stderr) == (1, config == "fsdp")
    assert_same_run(tmp_path / "one", tmp_path / "two", settings["model"])


@pytest.mark.parametrize(("architecture", "frozen"), [("sliding", None), ("qwen3.5", 1)])
def test_fsdp_keeps_in_step_with_trees_as_rows_or_frozen_layers(sft, tmp_path, architecture, frozen):
    settings = sft | {
        "model": tiny.save(tmp_path / "model", architecture),
        "freeze_layers": frozen,
        "learning_rate": 1e-3,
        "precision": "fp32",
    }
    train(Recipe(**settings, out=str(tmp_path / "one")))
    done = fork_two(tmp_path, settings | {"out": "two", "micro_batch_tokens": 700}, "fsdp")
    assert done.returncode == 0, done.stderr
    assert_same_run(tmp_path / "one", tmp_path / "two", settings["model"])


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_accumulation_and_checkpointing_leave_the_update_alone(sft, tmp_path, architecture):
    settings = sft | {
        "model": tiny.save(tmp_path / "model", architecture),
        "learning_rate": 1e-3,
        "precision": "fp32",
    }
    train(Recipe(**settings, out=str(tmp_path / "whole"), micro_batch_tokens=10**6))
    train(Recipe(**settings, out=str(tmp_path / "parts"), micro_batch_tokens=1, gradient_checkpointing=True))
    assert_same_run(tmp_path / "whole", tmp_path / "parts", settings["model"])


def test_a_pass_that_runs_out_of_memory_is_split_and_then_recomputed(sft, tmp_path, monkeypatch, capsys):
    """It fails in the backward pass, when a part of the gradient is there already."""
    settings = sft | {"learning_rate": 1e-3, "precision": "fp32", "validation_size": 0, "max_steps": 1}
    settings |= {"micro_batch_tokens": 10**5, "batch_size": 1}
    train(Recipe(**settings, out=str(tmp_path / "whole")))
    backward, seen = Learner._backward, []

    def failing(learner, packed, *rest):
        metrics = backward(learner, packed, *rest)
        seen.append((len(packed.tree.children(-1)), learner.policy.model.get_decoder().layers[1].training))
        if seen[-1] != fits:
            raise torch.OutOfMemoryError
        return metrics

    monkeypatch.setattr(Learner, "_backward", failing)
    fits = 1, True
    train(Recipe(**settings, out=str(tmp_path / "parts")))
    assert seen[0] == (2, False) and "ran out of memory" in capsys.readouterr().err
    assert_same_run(tmp_path / "whole", tmp_path / "parts", settings["model"])
    fits = None
    with pytest.raises(torch.OutOfMemoryError):
        train(Recipe(**settings, out=str(tmp_path / "never")))


def test_checkpointing_recomputes_each_layer(sft, tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    calls, forward, counts = [], LlamaMLP.forward, []
    monkeypatch.setattr(LlamaMLP, "forward", lambda *given: calls.append(1) or forward(*given))
    for flag in (False, True):
        train(
            Recipe(
                **sft, out=str(tmp_path / str(flag)), gradient_checkpointing=flag, micro_batch_tokens=10**6
            )
        )
        counts.append(len(calls) - sum(counts))
    assert counts[1] - counts[0] == 2 * 2  # layers, and steps


SIGNALLING = """
import os, pathlib
from cipr.trainer.losses import kl

def divergence(*sides):
    log, armed = (pathlib.Path(__file__).parent / name for name in ("run/metrics.jsonl", "armed"))
    if armed.exists() and log.exists() and log.read_text().count("\\n") == 3:
        os.kill(os.getpid(), int(armed.read_text()))
    return kl(*sides)
"""


@pytest.mark.parametrize(
    ("algorithm", "kill", "config"),
    [
        ("sft", signal.SIGKILL, None),
        ("grpo", signal.SIGKILL, None),
        ("sft", signal.SIGTERM, None),
        ("sft", signal.SIGKILL, "fsdp"),
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(sft, toy, tmp_path, algorithm, kill, config):
    """It is signalled in step 4."""
    (tmp_path / "killer.py").write_text(SIGNALLING)
    settings = (sft if algorithm == "sft" else toy | {"lora_rank": 2, "batch_size": 3}) | {
        "max_steps": 5,
        "learning_rate": 1e-3,
    }
    settings |= {
        "warmup_steps": 1,
        "schedule": "cosine",
        "divergence": f"{tmp_path}/killer.py:divergence",
        "precision": "fp32",
    }
    train(Recipe(**settings, out=str(tmp_path / "unbroken")))
    settings |= {"out": str(tmp_path / "run"), "checkpoint_every": 2 if kill == signal.SIGKILL else None}

    (tmp_path / "armed").write_text(str(int(kill)))
    done = (
        fork_two(tmp_path, settings, config)
        if config
        else forked.run(["cipr-train", written(tmp_path, settings)])
    )
    (tmp_path / "armed").unlink()
    assert done.returncode != 0
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [
        "step-2" if kill == signal.SIGKILL else "step-4"
    ], done.stderr
    (tmp_path / "run/checkpoints/.step-5").mkdir()  # as a kill while saving would leave

    other = str(build_records(tmp_path, [record()]).folder)
    for changes, message in (
        ({}, "pass --resume"),
        ({"resume": True, "seed": 1}, "seed was 0, and is now 1"),
        ({"resume": True, "data": other}, "not those that it was trained on"),
    ):
        with pytest.raises(CiprError, match=message):
            train(Recipe(**settings | changes))
    tiny.model(initializer_range=0.2).save_pretrained(tiny.save(tmp_path / "other"))
    with pytest.raises(CiprError, match="not the model that it began from"):
        train(Recipe(**settings | {"model": str(tmp_path / "other")}, resume=True))
    if config:
        alone = shutil.copytree(tmp_path / "run", tmp_path / "alone")
        train(Recipe(**settings | {"out": str(alone)}, resume=True))
        assert_same_run(tmp_path / "unbroken", alone, settings["model"])
        assert "Resuming after step 2" in fork_two(tmp_path, settings | {"resume": True}, config).stderr
    else:
        train(Recipe(**settings, resume=True))
        assert torch.equal(weights(tmp_path / "run"), weights(tmp_path / "unbroken"))
    assert_same_run(tmp_path / "unbroken", tmp_path / "run", settings["model"])
    assert contents(tmp_path / "run").keys() == contents(tmp_path / "unbroken").keys()

    finished = contents(tmp_path / "run")
    assert (train(Recipe(**settings, resume=True)).steps, contents(tmp_path / "run")) == (5, finished)


def test_a_kill_while_a_model_is_being_replaced_loses_neither(sft, tmp_path, monkeypatch):
    settings, replace = sft | {"out": str(tmp_path / "run")}, Path.replace
    train(Recipe(**settings))
    train(Recipe(**sft, out=str(tmp_path / "wanted"), seed=1))
    (tmp_path / "run/unfinished/checkpoints/.step-1").mkdir(parents=True)
    with pytest.raises(CiprError, match="seed was 0"):
        train(Recipe(**settings, seed=1, resume=True))

    def dying(source, target):
        if target == tmp_path / "run/cipr.json":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        train(Recipe(**settings, seed=1, overwrite=True))
    monkeypatch.delattr(Learner, "accumulate")
    train(Recipe(**settings, seed=1, resume=True))
    assert torch.equal(weights(tmp_path / "run"), weights(tmp_path / "wanted"))
    assert contents(tmp_path / "run").keys() == contents(tmp_path / "wanted").keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_target": ("q_proj",), "lora_rank": 0}, "need a --lora-rank"),
        ({"lora_rank": 1, "lora_target": ("q_proj", "v_prj")}, "no module 'v_prj'"),
        ({"lora_rank": 1, "lora_target": ("lm_head",)}, "holds the embeddings"),
        ({"freeze_layers": 2}, "leaves none of the model's 2 layers"),
    ],
)
def test_mistakes_in_choosing_the_weights(sft, tmp_path, settings, message):
    tiny.model(tie_word_embeddings=True).save_pretrained(tiny.save(tmp_path / "tied"))
    with pytest.raises(CiprError, match=message):
        train(Recipe(**sft | settings | {"model": str(tmp_path / "tied")}, out=str(tmp_path / "run")))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("qwen3.5", {}),
        ("llama", {"lora_rank": 2}),
        ("llama", {"gradient_checkpointing": True}),
    ],
)
def test_frozen_layers_stay_as_they_are_and_take_no_backward_pass(
    sft, tmp_path, monkeypatch, architecture, settings
):
    source = tiny.save(tmp_path / "model", architecture)
    needs_gradient, accumulate = set(), Learner.accumulate

    def watched(learner, update):
        lowest = learner.policy.model.get_decoder().layers[0]
        with lowest.register_forward_hook(lambda _, inputs, output: needs_gradient.add(output.requires_grad)):
            return accumulate(learner, update)

    monkeypatch.setattr(Learner, "accumulate", watched)
    train(Recipe(**sft | settings | {"model": source, "out": str(tmp_path / "run"), "freeze_layers": 1}))
    before, after = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (source, tmp_path / "run"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert not [name for name in changed if "layers.0." in name or "embed" in name]
    assert "model.layers.1.mlp.up_proj.weight" in changed
    assert needs_gradient == {False}


def test_reading_the_reference_leaves_frozen_adapters_frozen(toy, tmp_path, monkeypatch):
    thawed, step = [], Learner.step

    def watched(learner, rate):
        parameters = learner.policy.model.named_parameters()
        thawed.append({name for name, p in parameters if p.requires_grad} ^ learner.parameters.keys())
        step(learner, rate)

    monkeypatch.setattr(Learner, "step", watched)
    settings = toy | {"max_steps": 1, "batch_size": 1, "lora_rank": 2, "freeze_layers": 1}
    train(Recipe(**settings, reference_weight=0.1, out=str(tmp_path)))
    assert thawed == [set()]


@pytest.mark.parametrize(("kind", "message"), [(CiprError, "^no such row$"), (KeyError, "no such row")])
def test_an_error_in_a_worker_arrives_and_leaves_none_running(kind, message):
    def read(row):
        raise kind("no such row")

    before = set(multiprocessing.active_children())
    with pytest.raises(kind, match=message) as held, mapped_ahead(read, range(9), 2, None) as results:
        list(results)
    assert held.traceback and set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_lora_is_merged_into_a_plain_model(sft, tmp_path, precision):
    sft = sft | {"precision": precision}
    result = train(Recipe(**sft, out=str(tmp_path), lora_rank=2, lora_target=("q_proj",), learning_rate=0.02))
    before, after = (load_file(Path(folder) / "model.safetensors") for folder in (sft["model"], tmp_path))
    changes = {
        name: after[name] - before[name] for name in after if not torch.equal(after[name], before[name])
    }
    assert (before.keys(), sorted(changes)) == (
        after.keys(),
        [f"model.layers.{n}.self_attn.q_proj.weight" for n in (0, 1)],
    )
    assert [torch.linalg.matrix_rank(change, atol=1e-5) for change in changes.values()] == [2, 2]
    again = train(Recipe(**sft | {"model": str(tmp_path)}, out=str(tmp_path / "again"), learning_rate=0))
    assert again.validation[0]["loss"] == pytest.approx(
        result.validation[-1]["loss"], abs=1e-4 if precision == "fp32" else 0.02
    )
    assert "attn_implementation" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [2, 4, 4, 4, 4]), ("linear", [2, 4, 4, 8 / 3, 4 / 3]), ("cosine", [2, 4, 4, 3, 1])],
)
def test_the_schedule_reaches_the_log_and_tensorboard(sft, tmp_path, schedule, rates):
    settings = {
        "max_steps": 5,
        "batch_size": 1,
        "learning_rate": 4e-3,
        "warmup_steps": 2,
        "schedule": schedule,
    }
    train(Recipe(**sft | settings, out=str(tmp_path), report_to=("tensorboard",)))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [1000 * line["learning_rate"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == pytest.approx(
        rates
    )
    assert [1000 * event.value for event in events.Scalars("learning_rate")] == pytest.approx(rates)
    assert [event.step for event in events.Scalars("validation/loss")] == [0, 5]


def test_data_comes_from_the_hub_and_the_model_goes_to_it(sft, tmp_path):
    settings = sft | {
        "data": "hf://datasets/owner/data",
        "out": "run",
        "push_to_hub": "model",
        "validation_size": 0,
    }
    with hub_stub.serving(contents(Path(sft["data"]))) as hub:
        environment = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "dummy", "HF_HUB_DISABLE_XET": "1"}
        environment |= {
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "CIPR_CACHE": str(tmp_path / "cache"),
        }
        command = [sys.executable, "-m", "cipr.trainer", written(tmp_path, settings)]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {path.split("/")[5] for path in hub.paths if "parquet" in path} == {hub_stub.COMMIT}
    assert not [path for path in hub.paths if "validation" in path]
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    saved = contents(tmp_path / "run")
    assert hub.pushed.keys() == saved.keys() - {"samples.json"}
    assert {name for name in hub.pushed if hub.pushed[name] != saved[name]} == {"cipr.json", ".cipr-run"}
    card = ModelCard.load(tmp_path / "run/README.md")
    assert ("cipr" in card.data.tags, "Adapter" in card.text, str(tmp_path.parent) in card.content) == (
        True,
        True,
        False,
    )


def test_pairs_are_memory_mapped(tmp_path):
    dataset = build({"sources": [str(DEMO)], "variants": 20}, tmp_path)
    (cache := Path(os.environ["CIPR_CACHE"]) / "arrow").mkdir(exist_ok=True)
    (cache / f"{dataset.info.shards[0].sha256}.arrow").write_bytes(b"cut short")
    before = pa.total_allocated_bytes()
    pairs = Pairs(dataset, ["twins"], "train")
    assert len(pairs) == 920
    assert pa.total_allocated_bytes() - before < 10_000 < 1_000_000 < dataset.table("twins", "train").nbytes


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_a_long_pair_builds_nothing_quadratic_and_no_logits_for_its_prompt(tmp_path, architecture):
    tiny.model(architecture, max_position_embeddings=9999).save_pretrained(tiny.save(tmp_path / "model"))
    data = build_records(tmp_path, [record("§" * 2000)]).folder
    with Allocations() as allocations:
        train(Recipe(data=str(data), model=str(tmp_path / "model"), out=str(tmp_path / "run")))
    length = read_jsonl(tmp_path / "run/metrics.jsonl")[0]["tokens"] / 2
    assert length > 4000
    assert length * 32 < allocations.largest < length * 300  # the vocabulary has 900 tokens


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MemoryError(), None])
def test_running_out_of_memory_names_the_settings(toy, tmp_path, monkeypatch, error):
    def exhaust(*_):
        raise error or torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(Learner, "accumulate", exhaust)
    done = CliRunner().invoke(cli.main, [written(tmp_path, toy | {"out": "run"})])
    assert done.exit_code == 1
    assert "ran out of memory. Lower --micro-batch-tokens or --sampling-tokens" in done.stderr


def test_a_recipe_extends_another_with_its_own_paths(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "base.yaml").write_text("data: pairs\nmodel: m\nseed: 1\nepochs: 2")
    (tmp_path / "in/own.yaml").write_text("extends: ../base.yaml\nseed: 3\nout: run")
    recipe = load_recipe(tmp_path / "in/own.yaml", {"epochs": 4})
    assert (recipe.data, recipe.out, recipe.seed, recipe.epochs) == (
        str(tmp_path / "pairs"),
        str(tmp_path / "in/run"),
        3,
        4,
    )
    (tmp_path / "base.yaml").write_text("extends: in/own.yaml")
    with pytest.raises(CiprError, match="extend each other"):
        load_recipe(tmp_path / "in/own.yaml", {})


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("sampler", ["batched", "continuous"])
def test_grpo_on_cuda(toy, tmp_path, sampler):
    train(Recipe(**toy, out=str(tmp_path), sampler=sampler, reference_weight=0.1))
    line = read_jsonl(tmp_path / "metrics.jsonl")[0]
    assert min(line["rescoring_kl"], line["rollout_kl"]) > 0
    assert Policy.load(tmp_path).model.dtype == torch.float32
    assert json.loads((tmp_path / "cipr.json").read_text())["steps"] == 2


@pytest.mark.gpu
@needs_cuda
def test_a_gpu_that_fills_up_gives_the_same_update_in_smaller_passes(sft, tmp_path, capsys):
    tiny.model(intermediate_size=2**14).save_pretrained(tiny.save(tmp_path / "model"))
    settings = sft | {"model": str(tmp_path / "model"), "batch_size": 8, "precision": "fp32"}
    torch.cuda.reset_peak_memory_stats()
    train(Recipe(**settings, out=str(tmp_path / "whole")))
    torch.cuda.empty_cache()
    half = torch.cuda.max_memory_allocated() / 2
    torch.cuda.set_per_process_memory_fraction(half / torch.cuda.mem_get_info()[1])
    try:
        train(Recipe(**settings, out=str(tmp_path / "parts")))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in capsys.readouterr().err
    assert_same_run(tmp_path / "whole", tmp_path / "parts", settings["model"])


@pytest.mark.gpu
@needs_cuda
def test_sampling_does_not_wait_for_the_gpu_at_each_token():
    policy = Policy(tiny.model().cuda(), tiny.tokenizer())
    policy.stop_tokens = [-1]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            LocalEngine(policy).generate([((10, 11, 12), 0), ((10, 13), 1)], Sampling(4, 128, 1, 10**6))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) < 32
