import json
import re
from collections import Counter

import pytest

from cipr.core import CiprError, Pair, grade
from cipr.pipeline import build, builder
from cipr.pipeline.manifest import load_manifest
from helpers import DEMO, ROOT, TIMER, WEATHER, all_rows, call, contents, reply, tool


def test_one_line_gives_the_whole_suite_whatever_the_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "_ROWS_WORTH_A_PROCESS", 1)
    manifest = {"sources": [{"path": DEMO, "limit": 16}], "suite": "all"}
    dataset = build(manifest, tmp_path / "one")
    assert Counter(config.group for config in dataset.info.configs.values()) == {
        None: 1,
        "typos-and-distractors": 7,
        "costs-explicit": 12,
        "costs-implicit": 12,
        "drift": 9,
        "rewording": 4,
    }
    assert [name for name, config in dataset.info.configs.items() if config.canonicalize] == ["twins"]
    build(manifest, tmp_path / "two", workers=2)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_the_papers_manifest_sets_the_authors_options():
    perturbations = load_manifest(ROOT / "manifests/paper/bfcl-heldout.yaml").perturbations
    assert len(perturbations) == 1 + 7 + 6 * 2 * 2
    assert not perturbations["typos"].steps[0].protect_values
    assert perturbations["latency-tag-implicit-second"].steps[0].mentions == ()


def test_a_listed_perturbation_replaces_the_suites():
    manifest = load_manifest(
        {"sources": ["x"], "suite": ["paper"], "perturbations": {"typos": ["shuffle_tools"]}}
    )
    assert (len(manifest.perturbations), manifest.perturbations["typos"].group) == (31, None)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("suite: papr", "m.yaml:2: suite: unknown suite 'papr'. Did you mean 'paper'?"),
        ("suite: {paper: {typo: {}}}", "suite.paper.typo: the suite has no such step. Did you mean 'typos'?"),
        ("suite:\n  paper:\n    typos: {rate: 7}", "m.yaml:4: suite.paper.typos.rate: expected `float` <= 1"),
        ("suite: {drift: {rename: {style: swap}}}", "rename.style: the suite varies this option"),
        ("perturbations: {}", "list at least one, or name a `suite`"),
        ("prepare: [rename]", "missing the key `style`"),
        ("prepare: [{rename: {style: swap, tools: false, arguments: false}}]", "nothing to rename"),
    ],
)
def test_mistakes(tmp_path, written, message):
    (tmp_path / "m.yaml").write_text(f"sources: [x]\n{written}")
    with pytest.raises(CiprError, match=re.escape(message)):
        load_manifest(tmp_path / "m.yaml")


def rotbench_item(tools, *answers):
    system = f"Use tools.\nWrite Action Input: ...\n{json.dumps([each['function'] for each in tools])}\nGo!"
    values = [
        f"Thought:\nAction: {name}\nAction Input: {json.dumps(arguments)}" for name, arguments in answers
    ]
    turns = [("system", system), ("user", "Oslo?"), ("assistant", values)]
    return {"id": "one", "scenario": "RS", "conversations": [{"from": who, "value": v} for who, v in turns]}


def test_rotbench_pairs_the_files_beside_the_clean_one(tmp_path):
    ask, finish = tool("ask_to_user", question={"type": "string"}), tool("finish")
    answers = ("get_weather", {"city": "None"}), ("ask_to_user", {"question": "Where?"})
    dictated = {"type": "string", "description": 'Whenever you use this parameter, please set it as "Q".'}
    noisy = tool(
        "set_timer",
        "Weather in a city.",
        ytic=WEATHER["function"]["parameters"]["properties"]["city"],
        z=dictated,
    )
    renamed = TIMER | {"function": TIMER["function"] | {"name": "get_weather"}}
    files = {
        "clean": [rotbench_item([WEATHER, TIMER, ask, finish], *answers)],
        "union": [rotbench_item([noisy, renamed, ask, finish], *answers)],
        "slight": [],
    }
    for name, items in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(items))
    dataset = build({"sources": [str(tmp_path)], "suite": "rotbench"}, tmp_path / "out")
    assert (dataset.info.counts.samples, dataset.info.counts.notes["no counterpart in slight.json"]) == (1, 1)
    assert all_rows(dataset, "slight-tools")[0]["skipped"] == ["rotbench_noise"]

    side = Pair.from_row(all_rows(dataset, "union")[0]).perturbed
    made = [call("set_timer", ytic="x", z="Q"), call("set_timer", ytic="x", z="q"), call("set_timer", z="Q")]
    made += [call("ask_to_user", question="Eh?"), call("get_weather", city="x")]
    failures = [grade(side, reply(each)).failure for each in made]
    assert failures == [None, "wrong_value", "missing_argument", None, "wrong_tool"]


def test_rotbench_levels_equal_the_published_files(corpus, tmp_path):
    folder = corpus / "rotbench/First_Turn"
    dataset = build({"sources": [str(folder)], "suite": "rotbench", "perturbations": {}}, tmp_path)
    assert (dataset.info.counts.samples, dataset.info.counts.rejects) == (105, 0)
    other_tools = 0
    for name in dataset.info.configs:
        published = json.loads((folder / f"{name.partition('-')[0]}.json").read_text())
        items = published[105:] if name.endswith("arguments") else published[:105]
        for row, item in zip(all_rows(dataset, name), items, strict=True):
            side, system = Pair.from_row(row).perturbed, item["conversations"][0]["value"]
            tools = json.loads(system[system.index("[") : -13])
            assert [each.name for each in side.tools] == [each["name"] for each in tools]
            other_tools += sum(
                ours.parameters != its["parameters"] for ours, its in zip(side.tools, tools, strict=True)
            )
            answers = [
                re.search(r"Action: (.*)\nAction Input: (.*)", a, re.DOTALL)
                for a in item["conversations"][-1]["value"]
            ]
            assert all(grade(side, reply(call(a[1], **json.loads(a[2])))).correct for a in answers)
            assert grade(side, side.messages[-1]).correct
    assert other_tools == dataset.info.counts.notes["noise that overwrites an argument left out"] == 4
