"""Runs on transformers models, in this process and behind `transformers serve`."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import snapshot_download

import tiny
from cipr.core import NOTATIONS, CiprError, Pair
from cipr.evaluator import Evaluation, evaluate, regrade
from cipr.pipeline import build
from cipr.policy.rendering import Renderer
from cipr.policy.tokens import Encoder
from cipr.trainer import Policy, Recipe, action_distribution, consistency_kl, train
from helpers import DEMO, all_rows, assistant, build_records, call, line, record, sample, user
from scripted import real_server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(dataset, model, out, **settings):
    summary = evaluate(Evaluation(data=str(dataset.folder), model=str(model), out=str(out), **settings))
    return summary, pq.read_table(out / "results.parquet").to_pylist()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return build({"sources": [str(DEMO)]}, tmp_path_factory.mktemp("demo"))


@pytest.mark.parametrize("notation", ["auto", *NOTATIONS])
def test_a_model_that_knows_the_answers_scores_them(tmp_path, notation):
    records = [record(), record(messages=[user("Hi"), assistant(content="Hello.")])]
    dataset = build_records(tmp_path, records, perturbations={"p": ["relabel"]})
    pairs = [Pair.from_row(row) for row in all_rows(dataset, "p")]
    tokenizer = tiny.tokenizer(template=tiny.real_template("llama3_1") if notation == "auto" else tiny.CHATML)
    policy = Policy(tiny.model(), tokenizer, notation)
    tiny.fit(
        policy, [pairs[0].canonical, pairs[0].perturbed, pairs[1].canonical, pairs[1].perturbed], until=0.7
    )
    policy.model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    for mode in ("generate", "choice"):
        _, rows = run(
            dataset, tmp_path / "model", tmp_path / mode, notation=notation, mode=mode, names="canonical"
        )
        assert [(row["correct"], row["cut_off"]) for row in rows] == [(True, False)] * 6
        assert [row["same_tool"] for row in rows if row["baseline"]] == [True] * 2


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_batches_give_what_single_prompts_give(demo, tmp_path, architecture, temperature):
    model = tiny.save(tmp_path / "model", architecture)
    settings = {"max_new_tokens": 6, "limit": 5, "temperature": temperature}
    one, many = (
        [row["output"] for row in run(demo, model, tmp_path / str(n), batch_size=n, **settings)[1]]
        for n in (1, 7)
    )
    assert one == many
    assert len(set(one)) > 1


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_batches_give_the_choices_of_single_prompts(demo, tmp_path, architecture):
    model = tiny.save(tmp_path / "model", architecture)
    runs = (run(demo, model, tmp_path / str(n), batch_size=n, mode="choice", limit=5)[1] for n in (1, 7))
    one, many = ([row["twin_mass"] for row in rows if row["baseline"]] for rows in runs)
    assert many == pytest.approx(one, rel=1e-3, abs=0)
    assert len(set(one)) == 5


@pytest.mark.parametrize("mode", ["choice", "generate"])
def test_a_batch_computes_once_what_its_prompts_share(tmp_path, monkeypatch, mode):
    dataset = build_records(tmp_path, [record(f"Rain {n}?") for n in range(4)], perturbations={"same": []})
    model, sizes, embed = tiny.save(tmp_path / "model"), [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda own, ids: sizes.append(ids.numel()) or embed(own, ids)
    )
    largest = []
    for size in (1, 4):
        sizes.clear()
        run(dataset, model, tmp_path / str(size), mode=mode, max_new_tokens=1, batch_size=size)
        largest.append(max(sizes))
    assert largest[0] < largest[1] < 2 * largest[0]


def test_bf16_does_not_round_close_tools_into_a_tie(demo, tmp_path):
    model = tiny.model(tie_word_embeddings=False)
    with torch.no_grad():  # a real model's logits are large, and differ by little
        model.get_input_embeddings().weight[:, 0] = 4
        model.get_output_embeddings().weight[:, 0] = 64
    model.save_pretrained(folder := tiny.save(tmp_path / "model"))
    runs = (
        run(demo, folder, tmp_path / precision, mode="choice", limit=8, precision=precision)[1]
        for precision in ("fp32", "bf16")
    )
    exact, halved = ([row["twin_mass"] for row in rows if row["twin_mass"] is not None] for rows in runs)
    assert halved != exact
    assert halved == pytest.approx(exact, rel=0.03, abs=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_greedy_replies_are_those_of_generate(tmp_path, architecture):
    dataset = build_records(tmp_path, [record(), record("Is it cold in Oslo, do you think?")])
    model = tiny.save(tmp_path / "model", architecture)
    _, rows = run(dataset, model, tmp_path / "run", max_new_tokens=70)
    policy, expected = Policy.load(model), []
    for pair in map(Pair.from_row, all_rows(dataset)):
        prompt = policy.prompt(pair.perturbed.messages[:-1], pair.perturbed.tools)
        tokens = policy.tokenizer.encode(prompt, add_special_tokens=False, return_tensors="pt")
        new = policy.model.generate(tokens, max_new_tokens=70, do_sample=False)[0, tokens.shape[1] :]
        expected.append(policy.tokenizer.decode(new))
    assert [row["output"] for row in rows if row["baseline"]] == expected


def test_choice_gives_the_readouts_figures_in_one_pass_a_batch(tmp_path, monkeypatch):
    both = assistant(call("get_weather", city="Oslo"), call("set_timer", minutes=5))
    dataset = build_records(tmp_path, [record(), record(messages=[user("Both"), both])], variants=2)
    model, reads, read = tiny.save(tmp_path / "model"), [], Policy.score
    sides = [Pair.from_row(row).canonical for row in all_rows(dataset)]
    tiny.fit(Policy.load(model), sides, until=0.1).model.save_pretrained(model)  # or it would never call
    with monkeypatch.context() as patch:
        patch.setattr(
            Policy, "score", lambda own, items, **how: reads.append(len(items)) or read(own, items, **how)
        )
        summary, rows = run(dataset, model, tmp_path / "run", mode="choice", batch_size=4)
    assert reads == [4, 4]

    policy = Policy.load(model)
    for row, stored in zip((row for row in rows if row["baseline"]), all_rows(dataset), strict=True):
        pair = Pair.from_row(stored)
        perturbed, canonical = (
            action_distribution(policy, side) for side in (pair.perturbed, pair.canonical)
        )
        assert row["twin_mass"] == pytest.approx(perturbed.twin_mass.item(), rel=1e-3)
        assert row["kl"] == pytest.approx(consistency_kl(perturbed, canonical).item(), rel=1e-3)
        assert row["kl"] > 0.01
        likeliest = max(perturbed.offered, key=lambda name: perturbed.offered[name][0])
        assert f": {likeliest} (" in row["answer"]
    assert regrade(tmp_path / "run") == summary


def test_choice_is_not_told_the_answer_by_the_references_own_words(tmp_path):
    model, oslo = tiny.save(tmp_path / "model"), call("get_weather", city="Oslo")
    turns = {
        "bare": assistant(oslo),
        "telling": assistant(oslo, content="get_weather it is", reasoning="get_weather"),
    }
    outputs = []
    for name, turn in turns.items():
        dataset = build_records(tmp_path / name, [record(messages=[user("Oslo?"), turn])])
        run(dataset, model, tmp_path / name / "run", mode="choice", thinking="on")
        outputs.append((tmp_path / name / "run/outputs.jsonl").read_text())
    assert outputs[0] == outputs[1]


def test_choice_through_the_adapter_tells_a_decoy_from_the_right_tool(tmp_path):
    records = [record(f"Oslo {n}?") for n in range(6)]
    dataset = build_records(tmp_path, records, suite="paper", perturbations={})
    kinds = ["cost-tag-explicit-first", "cost-tag-explicit-second"]
    _, rows = run(
        dataset,
        tiny.save(tmp_path / "m"),
        tmp_path / "run",
        mode="choice",
        names="canonical",
        perturbation=kinds,
    )
    classes = dict(zip(kinds, ([None, "decoy", "wrong_tool"], ["decoy", None, "wrong_tool"]), strict=True))
    perturbed = [row for row in rows if row["baseline"]]
    assert len(perturbed) == 12
    for row in perturbed:
        assert (
            row["failure"]
            == classes[row["perturbation"]][int(row["answer"].partition("function_")[2][:2]) - 1]
        )


def test_a_trained_model_brings_its_settings_and_a_new_one_is_not_resumed(demo, tmp_path, capsys):
    recipe = {"data": str(demo.folder), "model": tiny.save(tmp_path / "base"), "out": str(tmp_path / "model")}
    train(Recipe(**recipe, max_steps=1, batch_size=64, hold_out=0, notation="pythonic"))
    other = build(
        {"sources": [{"path": str(DEMO), "name": "again"}], "suite": "rewording"}, tmp_path / "other"
    )
    summary, _ = run(other, recipe["out"], tmp_path / "run", mode="choice", limit=3)
    assert (summary.run.asking.notation, summary.run.asking.canonicalize.describe) == ("pythonic", True)
    assert "trained on 3 of these samples" in capsys.readouterr().err
    train(Recipe(**recipe, max_steps=2, notation="pythonic", overwrite=True))
    with pytest.raises(CiprError, match="holds a run with weights"):
        run(other, recipe["out"], tmp_path / "run", mode="choice", limit=3)


def test_a_local_model_is_known_by_its_weights_and_not_by_its_path(demo, tmp_path, monkeypatch, capsys):
    tiny.save(tmp_path / "models/tiny")
    monkeypatch.chdir(tmp_path)
    first, _ = run(demo, "models/tiny", tmp_path / "run", mode="choice", limit=2)
    monkeypatch.chdir("models")
    again, _ = run(demo, "tiny", tmp_path / "run", mode="choice", limit=2)
    assert (first.run.asking.model, again.measures) == ("models/tiny", first.measures)
    assert "Asked 0 questions" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["generate", "choice"])
def test_a_prompt_too_long_is_an_error_and_not_a_wrong_answer(tmp_path, mode):
    dataset = build_records(tmp_path, [record(), record("Oslo? " * 3000)])
    summary, _ = run(dataset, tiny.save(tmp_path / "model"), tmp_path / "run", mode=mode, max_new_tokens=2)
    assert summary.health.errors == {"the prompt does not fit the model's context of 2,048 tokens": 3}
    assert (line(summary, "twins").turns, line(summary, "twins").errors) == (1, 1)


def test_prompts_too_long_do_not_stop_a_run_that_has_others_to_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("cipr.support.scheduler.HOPELESS", 2)
    dataset = build_records(tmp_path, [record(), record("Oslo? " * 3000)])
    summary, _ = run(dataset, tiny.save(tmp_path / "model"), tmp_path / "run", mode="choice")
    assert (line(summary, "twins").turns, line(summary, "twins").errors) == (1, 1)


def test_sampling_is_seeded(demo, tmp_path):
    model = tiny.save(tmp_path / "model")
    first, again, other = (
        [
            row["output"]
            for row in run(
                demo, model, tmp_path / str(n), temperature=1, seed=seed, limit=1, max_new_tokens=5
            )[1]
        ]
        for n, seed in enumerate((1, 1, 2))
    )
    assert first == again != other


def test_smollm2_says_the_same_in_process_and_through_a_real_server(tmp_path):
    model = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    dataset = build_records(tmp_path, [record()])
    settings = {"notation": "hermes", "max_new_tokens": 12, "precision": "fp32"}
    _, local = run(dataset, model, tmp_path / "local", **settings)
    with real_server(model) as url:
        _, served = run(dataset, model, tmp_path / "served", endpoint=url, **settings)
    for column in ("output", "prompt_tokens", "failure"):
        assert [row[column] for row in served] == [row[column] for row in local], json.dumps(served)
    assert all(row["output"] for row in local)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("mode", ["generate", "choice"])
def test_on_cuda(demo, tmp_path, mode):
    summary, rows = run(
        demo, tiny.save(tmp_path / "model"), tmp_path / "run", mode=mode, limit=4, max_new_tokens=4
    )
    assert summary.run.asking.precision == "bf16"
    assert {row["error"] for row in rows} == {None}


def test_trained_samples_are_known_by_content_whatever_became_of_their_dataset(tmp_path, capsys):
    records = [record(f"Call get_weather for town {n}.") for n in range(9)]
    data = build_records(tmp_path, records[:6]).folder
    settings = {"batch_size": 2, "max_steps": 2, "out": str(tmp_path / "first")}
    train(Recipe(data=str(data), model=tiny.save(tmp_path / "base"), **settings))
    more = build_records(tmp_path / "more", records[6:7]).folder
    train(Recipe(data=str(more), model=str(tmp_path / "first"), out=str(tmp_path / "second")))
    shutil.rmtree(data)

    again = build_records(tmp_path / "again", records[::-1], canonicalize=False)
    for name, count in (("first", 4), ("second", 5)):
        summary, _ = run(again, tmp_path / name, tmp_path / f"{name}-run", mode="choice")
        assert summary.run.trained_on == count

    (tmp_path / "first/samples.json").unlink()
    run(again, tmp_path / "first", tmp_path / "unknown", mode="choice")
    assert "cannot tell whether the model was trained on these" in capsys.readouterr().err


def test_strict_is_in_no_prompt():
    encoder = Encoder(Renderer(tiny.tokenizer("merging", tiny.real_template("qwen2_5")), "auto", False))
    plain = sample()
    strict = plain.replace(tools=tuple(each.replace(strict=True) for each in plain.tools))
    prompts = [encoder.encode(each, decisions=False)[0].prompt for each in (plain, strict)]
    assert prompts[0] == prompts[1]
