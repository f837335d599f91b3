import json
import random
import shutil

import datasets
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import official  # noqa: F401  # makes the checker importable
import tiny
from cipr.core import NOTATIONS, Call, CiprError
from cipr.pipeline import build
from cipr.pipeline.cli import main
from helpers import (
    DEMO,
    ROOT,
    all_rows,
    assistant,
    build_records,
    call,
    contents,
    obj,
    read_jsonl,
    record,
    tool,
    user,
)

VALUES = {
    "third": 0.3,
    "tiny": -1e-12,
    "whole": 2.0,
    "big": 2**62 + 1,
    "text": 'é\n"',
    "none": None,
    "free": {},
}
EXACT = record(
    messages=[user("Keep."), assistant(call("keep", **VALUES))],
    tools=[tool("keep", **{k: {} for k in VALUES})],
)
NO_CALL = {"query": "Hello.", "tools": record()["tools"], "answers": []}


def run(folder, target, out, *flags):
    return CliRunner().invoke(main, ["export", str(folder), "--to", target, "--out", str(out), *flags])


def export(dataset, target, *flags):
    """The folder and the counts."""
    result = run(dataset.folder, target, out := dataset.folder.with_name(target), "--json", *flags)
    assert result.exit_code == 0, result.output
    counts = json.loads(result.stdout)
    assert counts["examples"] == counts["written"] + sum(counts["left_out"].values())
    return out, counts


def as_it_is(folder, records, **manifest):
    return build_records(folder, records, canonicalize=False, perturbations={"twins": []}, **manifest)


def load(path):
    return datasets.Dataset.from_parquet(str(path), cache_dir=str(path.parent / "cache"))


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize(("side", "written"), [("canonical", 2), ("perturbed", 6), ("both", 8)])
def test_a_canonical_side_is_written_once_for_all_its_variants(tmp_path, side, written):
    out, _ = export(build_records(tmp_path, [record(), record()], variants=3), "openai", "--side", side)
    assert len(read_jsonl(out / "train.jsonl")) == written


def test_openai_builds_again_to_the_same_columns(tmp_path):
    dataset = build_records(tmp_path, [EXACT, *DEMO.read_text().splitlines()])
    out, _ = export(dataset, "openai", "--side", "perturbed")
    records = read_jsonl(out / "train.jsonl")
    assert isinstance(records[0]["messages"][1]["tool_calls"][0]["function"]["arguments"], str)
    again = [(row["messages"], row["tools"]) for row in all_rows(as_it_is(tmp_path / "again", records))]
    assert again == [(row["perturbed_messages"], row["perturbed_tools"]) for row in all_rows(dataset)]


@pytest.mark.parametrize("target", ["openai", "trl", "sharegpt"])
def test_an_empty_reference_is_never_taught(tmp_path, target):
    _, counts = export(as_it_is(tmp_path, [NO_CALL, record()]), target, "--side", "canonical")
    assert counts["left_out"] == {"the reference is empty, and would teach an empty reply": 1}


def test_a_format_without_weights_leaves_out_what_must_not_be_learned(tmp_path):
    asked, again = record()["messages"], [user("Again."), assistant(content="No.")]
    conversations = [
        asked,
        [user("Hi."), assistant(), *again],
        [*asked, assistant(content="It rains."), *again],
    ]
    dataset = as_it_is(tmp_path, [record(messages=messages) for messages in conversations])
    assert export(dataset, "openai", "--side", "canonical")[1]["written"] == 3
    for target in ("trl", "sharegpt"):
        assert export(dataset, target, "--side", "canonical")[1]["left_out"] == {
            "it would teach an empty turn": 1,
            "it would teach an answer whose tool result is missing": 1,
        }


@pytest.mark.parametrize("target", ["trl", "sharegpt"])
def test_history_is_taught_only_on_request(tmp_path, target):
    rude = [user("Hi."), assistant(content="Go away.", weight=0), *record()["messages"]]
    dataset = as_it_is(tmp_path, [record(), record(messages=rude), record("And now?")])
    out, counts = export(dataset, target, "--side", "canonical")
    (file,) = out.glob("train.*")
    assert "Go away" not in str(pq.read_table(file).to_pylist() if target == "trl" else read_jsonl(file))
    assert (counts["written"], ["--train-on-history" in why for why in counts["left_out"]]) == (2, [True])
    shutil.rmtree(out)
    assert export(dataset, target, "--side", "canonical", "--train-on-history")[1]["written"] == 3
    assert "only for trl" in run(dataset.folder, "openai", tmp_path / "no", "--train-on-history").stderr


@pytest.mark.parametrize("target", ["openai", "trl", "sharegpt", "verl", "bfcl"])
def test_an_export_is_read_back_only_on_request(tmp_path, target):
    dataset = build_records(tmp_path, [record(), record("And now?")])
    assert run(dataset.folder, target, out := tmp_path / "for/others").exit_code == 0
    for pattern in (tmp_path, tmp_path / "**/*"):
        info = build({"sources": [str(pattern)]}, tmp_path / "again", overwrite=True).info
        assert info.counts.records == 2
        assert any("export` wrote it" in why for why in info.skipped_files.values())
    if target != "verl":  # whose prompts no format reads
        assert build({"sources": [str(out)]}, tmp_path / "named").info.counts.records == 4


def test_an_export_is_known_by_its_stored_index_or_by_its_place(tmp_path):
    build_records(tmp_path, [record()])
    shutil.copytree(ROOT / "tests/stored/export-v1", tmp_path / "kept")
    shutil.copytree(tmp_path / "kept", tmp_path / "out-openai", ignore=shutil.ignore_patterns(".*"))
    assert build({"sources": [str(tmp_path)]}, tmp_path / "again").info.counts.records == 1
    (tmp_path / "kept/.cipr-export.json").write_text('{"format_version": 2}')
    with pytest.raises(CiprError, match="format version 2"):
        build({"sources": [str(tmp_path)]}, tmp_path / "again")


def test_sharegpt_takes_turns_as_llama_factory_demands(tmp_path):
    calls = [call("keep", **VALUES) | {"id": "a"}, call("keep") | {"id": "b"}]
    asked = [
        {"role": "system", "content": "Be kind."},
        user("Keep."),
        assistant(*calls, content="On it.", reasoning="Two."),
    ]
    done = assistant(content="Kept.")
    conversations = [
        [*asked, result("b", "second"), result("a", "first"), done],
        [*asked, result("b", "second"), result("c", "third"), done],
        [*asked, result("a", "[1, 2]"), result("b", "second"), result("b", "again"), done],
        [user("One."), user("Two."), done],
    ]
    dataset = as_it_is(tmp_path, [EXACT | {"messages": messages} for messages in conversations])
    out, counts = export(dataset, "sharegpt", "--side", "canonical")
    (written,) = read_jsonl(out / "train.jsonl")
    made = json.dumps([each["function"] for each in calls], ensure_ascii=False)
    assert [(turn["from"], turn["value"]) for turn in written["conversations"]] == [
        ("human", "Keep."),
        ("function_call", f"<think>\nTwo.\n</think>\n\n{made}"),
        ("observation", "first\n</tool_response>\n<tool_response>\nsecond"),
        ("gpt", "Kept."),
    ]
    assert (written["system"], json.loads(written["tools"])) == ("Be kind.", [EXACT["tools"][0]["function"]])
    assert list(counts["left_out"].values()) == [2, 1]
    assert list(counts["notes"]) == ["results put in the order of their calls", "text beside a call dropped"]
    trl, _ = export(dataset, "trl", "--side", "canonical")
    shown = str(pq.read_table(trl / "train.parquet")["messages"][0].as_py())
    assert shown.index("first") < shown.index("second")
    assert json.loads((out / "dataset_info.json").read_text())["train"]["file_name"] == "train.jsonl"


def test_sharegpt_builds_again_to_the_same_tools_and_calls(tmp_path):
    def essence(row, side):
        messages = json.loads(row[f"{side}messages"])
        turns = [
            (m["role"], [c["function"] for c in m.get("tool_calls", ())] or m["content"]) for m in messages
        ]
        return row[f"{side}tools"], repr(turns), [message.get("reasoning_content") for message in messages]

    dataset = build_records(tmp_path, [EXACT, *DEMO.read_text().splitlines()])
    out, _ = export(dataset, "sharegpt", "--side", "perturbed")
    again = all_rows(as_it_is(tmp_path / "again", read_jsonl(out / "train.jsonl")))
    assert [essence(row, "") for row in again] == [essence(row, "perturbed_") for row in all_rows(dataset)]


def test_trl_numbers_come_back_exact_or_are_left_out(tmp_path):
    rng = random.Random(0)
    short = [n / 100 for n in range(-100, 1000)] + [round(rng.uniform(-180, 180), 6) for _ in range(1000)]
    long = [rng.random() * 10 ** rng.randint(-30, 30) for _ in range(300)] + [5e-324, 1.7976931348623157e308]
    values = [short, VALUES, 2**70, *long]
    records = [record(messages=[user("Keep."), assistant(call("keep", value=value))]) for value in values]
    out, counts = export(as_it_is(tmp_path, records), "trl", "--side", "canonical")

    stored = pq.read_table(out / "train.parquet")["messages"].to_pylist()
    kept = []
    for row, (_, text) in zip(load(out / "train.parquet"), stored, strict=True):
        kept.append(values[int(row["id"].split(":")[1]) - 1])
        for message in (row["messages"][1], json.loads(text)):
            assert repr(message["tool_calls"][0]["function"]["arguments"]["value"]) == repr(kept[-1])
    assert kept[:2] == [short, VALUES]
    assert 2**70 not in kept
    assert counts["written"] > 0.9 * len(values)


def test_sft_trainer_takes_a_step_on_the_exact_values(tmp_path):
    from trl import SFTConfig, SFTTrainer

    out, _ = export(as_it_is(tmp_path, [EXACT, *DEMO.read_text().splitlines()[:3]]), "trl")
    tokenizer = tiny.tokenizer(template=tiny.real_template("qwen2_5"))
    model = tiny.model(vocabulary=len(tokenizer))
    before = model.get_input_embeddings().weight.detach().clone()
    settings = SFTConfig(
        str(tmp_path / "run"), max_steps=1, max_length=None, use_cpu=True, bf16=False, report_to="none"
    )
    trainer = SFTTrainer(
        model, settings, train_dataset=load(out / "train.parquet"), processing_class=tokenizer
    )
    seen = tokenizer.decode(trainer.train_dataset[0]["input_ids"])
    assert json.dumps(VALUES, ensure_ascii=False) in seen
    assert json.dumps(EXACT["tools"][0]) in seen
    assert trainer.train().training_loss > 0
    assert not before.equal(model.get_input_embeddings().weight)


@pytest.mark.parametrize("notation", NOTATIONS)
def test_verl_has_a_prompt_for_each_reference_turn(tmp_path, notation):
    messages = [*record()["messages"], result(None, "Rain."), assistant(content="Yes.")]
    dataset = as_it_is(tmp_path, [record(messages=messages)])
    out, _ = export(dataset, "verl", "--side", "canonical", "--notation", notation)
    first, second = load(out / "train.parquet")
    assert "get_weather" in first["prompt"][0]["content"]
    assert "Rain." in second["prompt"][-1]["content"]
    truths = [NOTATIONS[notation].parse(row["reward_model"]["ground_truth"]) for row in (first, second)]
    assert [(truth.calls, truth.content) for truth in truths] == [
        ((Call("get_weather", {"city": "Oslo"}),), ""),
        ((), "Yes."),
    ]
    assert [row["extra_info"]["index"] for row in (first, second)] == [0, 1]


def test_verl_keeps_values_or_leaves_the_turn_out(tmp_path):
    quoting = record(messages=[user("How?"), assistant(content="Write <tool_call> first.")])
    out, counts = export(as_it_is(tmp_path, [EXACT, quoting]), "verl", "--side", "canonical")
    (row,) = load(out / "train.parquet")
    assert json.dumps(VALUES, ensure_ascii=False) in row["reward_model"]["ground_truth"]
    assert counts["left_out"] == {"a turn does not read back the same from the hermes notation": 1}


def check_officially(dataset, out):
    """Each item's stored reference must pass, and fail once spoiled. Returns how many there are."""
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    rows, checked = {row["id"]: row for row in all_rows(dataset)}, 0
    for path in out.glob("*/possible_answer/*.json"):
        category = path.stem.removeprefix("BFCL_v4_")
        questions = path.parent.parent / path.name
        for question, truth in zip(read_jsonl(questions), read_jsonl(path), strict=True):
            row, side, turn = question["example"].rsplit("/", 2)
            messages = json.loads(rows[row]["messages" if side == "canonical" else "perturbed_messages"])
            reference = [m for m in messages if m["role"] == "assistant" and "weight" not in m][int(turn)]
            calls = [each["function"] for each in reference["tool_calls"]]
            for extra, is_right in (({}, True), ({"odd": 1}, False)):
                made = [{each["name"]: each["arguments"] | extra} for each in calls]
                verdict = ast_checker(
                    question["function"], made, truth["ground_truth"], Language.PYTHON, category, "any"
                )
                assert verdict["valid"] == is_right, question["example"]
            checked += 1
    return checked


def test_the_official_checker_accepts_the_references(tmp_path):
    point = obj({"x": {"type": "number"}, "tags": {"type": "array"}})
    schemas = [point, {"type": "array", "items": point}, {"type": ["number", "null"]}, {"type": "array"}, {}]
    values = [{"x": 1, "tags": ["a"]}, [{"x": 0.3}], [{"x": 0.3}, "b"], [1, 2], 2, None, "", [], {}]
    awkward = [
        record(messages=[user("Go."), assistant(call("f", a=value))], tools=[tool("f", a=schema)])
        for schema in schemas
        for value in values
    ]
    dataset = build_records(tmp_path, [EXACT, record(tools=[]), *awkward, *DEMO.read_text().splitlines()])
    out, counts = export(dataset, "bfcl")
    no_call = counts["files"]["train/BFCL_v4_irrelevance.json"]
    assert check_officially(dataset, out) == counts["written"] - no_call > 2 * len(awkward)
    assert counts["left_out"]["the reference calls an undeclared tool"] == 2


def test_the_official_checker_accepts_the_references_of_real_data(corpus, tmp_path):
    paths = ["bfcl/BFCL_v4_simple_java*.json", "bfcl/BFCL_v4_*parallel_multiple.json", "toolrl/test.parquet"]
    sources = [str(corpus / path) for path in (*paths, "rotbench/First_Turn/clean.json")]
    dataset = build({"sources": sources}, tmp_path / "out")
    assert check_officially(dataset, export(dataset, "bfcl")[0]) > 1000


@pytest.mark.parametrize("target", ["openai", "trl", "sharegpt", "verl", "bfcl"])
def test_the_stored_dataset_exports(tmp_path, target):
    assert run(ROOT / "tests/stored/dataset-v1", target, tmp_path).stdout.startswith("Wrote ")


@pytest.mark.parametrize(
    ("target", "out", "flags", "message"),
    [
        ("openai", "out", [], "is in the way"),
        ("openai", "new", [], "can hold none of the examples"),
        ("bfcl", "new", ["--split", "tran"], "Did you mean 'train'"),
        ("bfcl", "new", ["--notation", "hermes"], "only for verl"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, target, out, flags, message):
    dataset = build_records(tmp_path, [NO_CALL])
    before = contents(tmp_path)
    assert message in run(dataset.folder, target, tmp_path / out, *flags).stderr
    assert (contents(tmp_path), len(list(tmp_path.iterdir()))) == (before, 2)
