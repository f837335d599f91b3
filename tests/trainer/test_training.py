import itertools
import json
import math
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from cipr.core import Answers, Call, CiprError, Message, Pair
from cipr.pipeline import Dataset, build
from cipr.trainer import Policy, Recipe, action_distribution, cli, train
from cipr.trainer.data import DatasetStats, Pairs
from cipr.trainer.distributed import Distributed
from cipr.trainer.loop import validate
from cipr.trainer.recipe import load_recipe
from helpers import (
    DEMO,
    ROOT,
    assistant,
    build_records,
    call,
    contents,
    read_jsonl,
    record,
    user,
    write_jsonl,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(build(ROOT / "manifests/demo.yaml", tmp_path_factory.mktemp("data")).folder)


@pytest.fixture
def recipe(model, data, tmp_path):
    defaults = {"model": model, "data": data, "out": str(tmp_path / "run"), "max_steps": 2, "batch_size": 2}
    return lambda **changes: Recipe(**defaults | {"validation_size": 2, "precision": "fp32"} | changes)


def run(*arguments):
    return CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)


def weights(folder):
    return torch.cat([p.flatten() for p in AutoModelForCausalLM.from_pretrained(folder).parameters()])


@pytest.mark.parametrize(
    ("architecture", "template", "notation"),
    [("qwen2", "smollm2", "hermes"), ("qwen3.5", "qwen3_5_think", "qwen-xml")],
)
def test_a_run_learns_and_saves_what_plain_transformers_loads(
    tmp_path, data, architecture, template, notation
):
    source = tiny.save(tmp_path / "model", architecture, tiny.real_template(template))
    (tmp_path / "r.yaml").write_text(
        "model: model\nout: run\nmax_steps: 99\nlearning_rate: 1e-2\nthinking: off"
    )

    result = run(
        tmp_path / "r.yaml",
        "--data",
        data,
        "--max-steps",
        8,
        "--batch-size",
        2,
        "--validate-every",
        4,
        "--validation-size",
        4,
        "--json",
    )

    out = tmp_path / "run"
    steps, validation = read_jsonl(out / "metrics.jsonl"), read_jsonl(out / "validation.jsonl")
    assert json.loads(result.stdout)["validation"] == validation
    assert [line["step"] for line in steps] == list(range(1, 9))
    assert [line["step"] for line in validation] == [0, 4, 8]
    assert validation[-1]["loss"] < validation[0]["loss"] - 1
    assert {"canonical_accuracy", "perturbed_accuracy", "rescoring_kl", "twin_mass"} <= validation[0].keys()
    for line in steps:
        assert line["loss"] == pytest.approx(line["cross_entropy"] + 0.1 * line["rescoring_kl"])
        assert line["tokens"] > line["trained_tokens"] > 0 and line["seconds"] > 0

    assert not torch.equal(weights(out), weights(source))
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == tiny.real_template(template)
    assert AutoModelForCausalLM.from_pretrained(out).generation_config.eos_token_id == [
        tokenizer.eos_token_id
    ]
    info = json.loads((out / "cipr.json").read_text())
    assert (info["format_version"], info["notation"], info["native"]) == (2, notation, template != "smollm2")
    assert (info["dataset_hash"], info["canonicalize"]["same_name"]) == (Dataset(data).hash, "distinct")


def test_the_methods_differ_and_a_run_repeats_exactly_with_workers_too(recipe, tmp_path):
    logged, trained = {}, {}
    for name in ("standard", "multi", "cipr", "cipr again"):
        out = tmp_path / name
        settings = {"validation_size": 0, "learning_rate": 1e-3, "loader_workers": 2 * ("again" in name)}
        train(recipe(method=name.split()[0], out=str(out), **settings))
        logged[name], trained[name] = read_jsonl(out / "metrics.jsonl")[0], weights(out)
    assert (
        logged["standard"]["trained_tokens"]
        < logged["multi"]["trained_tokens"]
        == logged["cipr"]["trained_tokens"]
    )
    assert ["rescoring_kl" in line for line in logged.values()] == [False, False, True, True]
    assert torch.equal(trained["cipr"], trained["cipr again"])
    assert not torch.equal(trained["standard"], trained["multi"])


def test_validation_counts_right_and_wrong_choices(tmp_path):
    pairs = Pairs(build_records(tmp_path, [record()]), ["twins"], "train")
    (pair,) = pairs
    twin = next(tool.name for tool in pair.perturbed.tools if tool.origin.role == "twin")
    misled = pair.perturbed.replace(
        messages=(pair.perturbed.messages[0], Message("assistant", calls=(Call(twin, {}),)))
    )
    policy = tiny.fit(Policy(tiny.model(), tiny.tokenizer()), [pair.canonical, misled], until=0.9)

    measured = validate(policy, pairs, Distributed())

    assert [measured[f"{name}_accuracy"] for name in ("canonical", "perturbed", "gate")] == [1, 0, 1]
    assert measured["twin_mass"] > 0.9 and measured["rescoring_kl"] > 2

    # As in evaluation, the tool of another accepted answer is right too.
    (own,) = pair.canonical.messages[1].calls
    other = next(
        Call(tool.name, {}, target=n) for n, tool in pair.canonical.targets().items() if n != own.target
    )
    either = pair.canonical.replace(
        messages=(pair.canonical.messages[0], Message("assistant", calls=(other,)))
    )
    for accepted, accuracy in (((other,),), 0), (((other,), (own,)), 1):
        side = either.replace(answers=Answers("calls", accepted))
        assert validate(policy, [Pair(side, side)], Distributed())["canonical_accuracy"] == accuracy


def test_dropout_adds_no_disagreement(recipe, tmp_path):
    data = build_records(tmp_path, [record()], perturbations={"same": []}).folder
    source = tiny.save(tmp_path / "model")
    tiny.model(attention_dropout=0.5).save_pretrained(source)
    (tmp_path / "mine.py").write_text(
        "def gap(log_p, log_q): return (log_p.clamp_min(-20) - log_q.clamp_min(-20)).abs().sum(-1)"
    )
    train(recipe(data=data, model=source, notation="pythonic", divergence=f"{tmp_path}/mine.py:gap"))
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["rescoring_kl"] == 0


def test_a_recipe_made_in_python_is_checked(recipe):
    with pytest.raises(CiprError, match=r"method: unknown value 'cirp'. Did you mean 'cipr'"):
        train(recipe(method="cirp"))


def test_a_users_divergence_is_used(recipe, tmp_path):
    (tmp_path / "mine.py").write_text("def flat(log_p, log_q): return log_p.sum(-1) * 0 + 7")
    train(recipe(divergence=f"{tmp_path}/mine.py:flat"))
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["rescoring_kl"] == pytest.approx(7)


def test_a_saved_model_is_prompted_as_it_was_trained(recipe, tmp_path):
    train(recipe(notation="pythonic", thinking="on"))
    train(recipe(model=str(tmp_path / "run"), overwrite=True))
    renderer = Policy.load(tmp_path / "run").renderer
    assert (renderer.syntax.name, renderer.thinking) == ("pythonic", True)
    (tmp_path / "run/cipr.json").write_text('{"format_version": 3}')
    with pytest.raises(CiprError, match="format version 3"):
        Policy.load(tmp_path / "run")


def test_other_work_is_not_overwritten(recipe, tmp_path, model):
    train(recipe())
    before = contents(tmp_path / "run")
    with pytest.raises(CiprError, match="pass --overwrite"):
        train(recipe())
    with pytest.raises(CiprError, match="unfinished holds the last good state"):
        train(recipe(overwrite=True, learning_rate=1e38, weight_decay=1e3))
    assert before.items() <= contents(tmp_path / "run").items()
    train(recipe(overwrite=True, max_steps=1))
    assert contents(tmp_path / "run").keys() == before.keys()
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 1

    for folder in (model, write_jsonl(tmp_path / "mine/validation.jsonl", [record()]).parent):
        with pytest.raises(CiprError, match="did not write"):
            train(recipe(out=folder, overwrite=True))


@pytest.mark.parametrize("steps", [1, 5])
def test_a_loss_that_is_not_finite_keeps_the_last_good_state(recipe, tmp_path, model, steps):
    with pytest.raises(CiprError, match=r"not finite\. .* from after step 0"):
        train(recipe(learning_rate=1e38, weight_decay=1e3, max_steps=steps, validation_size=0))
    assert torch.equal(weights(tmp_path / "run"), weights(model))


def test_an_update_whose_gradient_is_not_finite_is_skipped(recipe, tmp_path, monkeypatch):
    backward, calls = Distributed.backward, itertools.count()
    settings = {"micro_batch_tokens": 10**6, "validation_size": 0, "max_steps": 3}
    monkeypatch.setattr(Distributed, "backward", lambda d, loss: backward(d, loss / (next(calls) != 1)))
    train(recipe(**settings))
    assert [line.get("skipped_updates") for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [
        None,
        1,
        None,
    ]
    assert weights(tmp_path / "run").isfinite().all()
    monkeypatch.setattr(Distributed, "backward", lambda d, loss: backward(d, loss / 0))
    with pytest.raises(CiprError, match="by step 3: the loss or its gradient is not finite"):
        train(recipe(**settings, overwrite=True))


def test_long_pairs_are_dropped_whole_and_counted(recipe, tmp_path):
    records = [record(f"Short {n}") for n in range(18)] + [record("Long " * 900)] * 2
    settings = {"data": str(build_records(tmp_path, records).folder), "max_length": 900, "hold_out": 0}
    with pytest.raises(CiprError, match=r"10.0% of the pairs would be dropped"):
        train(recipe(**settings))
    assert not (tmp_path / "run").exists()
    result = train(recipe(**settings, max_dropped=0.1, max_steps=None, batch_size=5))
    assert (result.pairs, result.steps, result.dropped) == (18, 4, {"longer than 900 tokens": 2})
    with pytest.raises(CiprError, match="no trainable token"):
        train(recipe(**settings | {"max_length": 5}, max_dropped=1, overwrite=True))


def test_a_pair_that_the_template_refuses_is_counted(recipe, tmp_path):
    parallel = record(messages=[user("Both."), assistant(*[call("get_weather", city="x")] * 2)])
    data = str(build_records(tmp_path, [record(), parallel]).folder)
    llama = tiny.save(tmp_path / "llama", template=tiny.real_template("llama3_2"))
    with pytest.raises(
        CiprError,
        match="1 dropped, such as in:2:0: the chat template refuses: This model only supports single",
    ):
        train(recipe(data=data, model=llama))


def bfcl_data(tmp_path, category):
    item = {"id": f"{category}_0", "question": [[user("Sing.")]], "function": record()["tools"]}
    return build({"sources": [str(write_jsonl(tmp_path / "items.json", [item]))]}, tmp_path / "data")


def test_an_empty_reference_teaches_not_to_call_and_no_empty_reply(recipe, tmp_path, monkeypatch):
    dataset = bfcl_data(tmp_path, "irrelevance")
    side = Pair.from_row(next(dataset.rows("twins", "train"))).canonical
    calling = side.replace(
        messages=(side.messages[0], Message("assistant", calls=(Call("function_01", {}),)))
    )
    eager = tiny.fit(Policy(tiny.model(), tiny.tokenizer()), [calling], until=0.2)
    eager.model.save_pretrained(tmp_path / "eager")
    eager.tokenizer.save_pretrained(tmp_path / "eager")
    before = action_distribution(eager, side).gate

    alone = recipe(
        data=str(dataset.folder), model=str(tmp_path / "eager"), method="standard", learning_rate=0.01
    )
    with pytest.raises(CiprError, match="no turn to train on calls a tool"):
        train(alone)
    monkeypatch.setattr(DatasetStats, "check_trainable", lambda *_: None)
    train(alone)

    first = read_jsonl(tmp_path / "run/metrics.jsonl")[0]
    assert (first["trained_tokens"], first["loss"]) == (1, pytest.approx(-before[1].item(), abs=1e-4))
    assert action_distribution(Policy.load(tmp_path / "run"), side).gate[0] < before[0] - 0.1


def test_a_turn_that_accepts_any_call_is_not_trained(recipe, tmp_path):
    with pytest.raises(CiprError, match=r"no trainable token.*any call is right"):
        train(recipe(data=str(bfcl_data(tmp_path, "live_relevance").folder)))


def test_held_out_perturbations_are_refused_unless_named(recipe, tmp_path):
    perturbations = {"later": {"steps": ["relabel"], "group": "names"}}
    data = str(build_records(tmp_path, [record()], perturbations=perturbations).folder)
    with pytest.raises(CiprError, match="held out"):
        train(recipe(data=data))
    assert train(recipe(data=data, perturbation=("later",))).pairs == 1


def test_an_epoch_visits_each_sample_once_and_rotates_its_variants(tmp_path):
    pairs = Pairs(build({"sources": [str(DEMO)], "variants": 3}, tmp_path, limit=10), ["twins"], "train")
    assert pairs.samples == 10
    visited = [pair for batch in itertools.islice(pairs.batches(4, seed=0), 9) for pair in batch]
    for epoch in range(3):
        assert len({pair.canonical.messages[0].content for pair in visited[10 * epoch :][:10]}) == 10
    assert len({str(pair.to_row()) for pair in visited}) == 30


@pytest.mark.parametrize(
    ("reasoning", "thinking", "warning", "is_trained"),
    [
        ("Hmm.", "off", "is left out", False),
        ("", "on", "have no reasoning", False),
        ("Hmm.", "auto", None, True),
    ],
)
def test_a_dry_run_marks_what_is_trained(tmp_path, model, reasoning, thinking, warning, is_trained):
    turns = [
        assistant(call("get_weather", city="Oslo"), reasoning_content=reasoning),
        {"role": "tool", "content": "Wet."},
    ]
    turns.append(assistant(content="Yes.", reasoning_content=reasoning))
    data = build_records(tmp_path, [record(messages=[user("Rain?"), *turns])]).folder

    result = run(
        "--data", data, "--model", model, "--notation", "pythonic", "--thinking", thinking, "--dry-run"
    )

    thought = "<think>\nHmm.\n</think>\n\n" if is_trained else ""
    assert f"⟦{thought}◆[◇function_01(city='Oslo')]<|im_end|>⟧" in result.stdout
    assert f"⟦{thought}◆Yes.<|im_end|>⟧" in result.stdout
    assert "longest turn: min" in result.stdout
    assert warning in result.stderr if warning else "Warning" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere"], "nowhere has no build.json"),
        (["--model", "./nowhere"], "no such folder"),
        (["--split", "trian"], "Did you mean 'train'?"),
        (["--perturbation", "twin"], "Did you mean 'twins'?"),
        (["--divergence", "kll"], "Did you mean 'kl'?"),
        (["--batch-size", "0"], "--batch-size: expected `int` >= 1"),
        (["--learning-rate", "nan"], "--learning-rate: expected `float`"),
        (["r.yaml"], "r.yaml:1: learning_rat: unknown key. Did you mean 'learning_rate'?"),
    ],
)
def test_a_mistake_gives_one_message(tmp_path, monkeypatch, model, data, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.yaml").write_text("learning_rat: 1")
    result = run("--data", data, "--model", model, "--out", "run", *arguments)
    assert result.exit_code == 1 and message in result.stderr


def test_the_shipped_recipes_load():
    paths = ROOT / "manifests/demo-recipe.yaml", ROOT / "study/recipe.yaml"
    recipes = [load_recipe(path, {"model": "any"}) for path in paths]
    assert [recipe.data for recipe in recipes] == [str(ROOT / "out/demo"), str(ROOT / "out/study/data/bfcl")]


def test_training_imports_no_data_science_stack(model, data, tmp_path):
    script = (
        "import sys; from cipr.trainer import Recipe, train;"
        "train(Recipe(data=sys.argv[1], model=sys.argv[2], out=sys.argv[3], max_steps=1, validation_size=0));"
        "print(sorted({'polars', 'duckdb', 'faker', 'datasets'} & sys.modules.keys()))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, data, model, tmp_path / "run"], text=True
    )
    assert printed == "[]\n"


@pytest.mark.parametrize(
    "precision",
    [
        "bf16",
        pytest.param(
            "auto",
            marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
        ),
    ],
)
@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_bf16_stays_close_to_fp32(recipe, tmp_path, precision, architecture, capsys):
    source, losses = tiny.save(tmp_path / "model", architecture), []
    for name in ("fp32", precision):
        train(recipe(model=source, precision=name, out=str(tmp_path / name), validation_size=0))
        losses.append(read_jsonl(tmp_path / name / "metrics.jsonl")[1]["loss"])
    assert " in bf16." in capsys.readouterr().err
    assert losses[0] != losses[1] and math.isclose(*losses, rel_tol=0.01)
    assert weights(tmp_path / precision).dtype == torch.float32
