"""`original` is the application's own interface, whatever the dataset stores."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import tiny
from cipr.core.protocols.chat_completions import write_messages, write_tools
from cipr.evaluator import Evaluation, compare, evaluate, local, regrade
from helpers import ROOT, assistant, build_records, call, line, record, reply, user

STORED = ROOT / "tests/stored"
TALK = [
    {"role": "system", "content": "Prefer get_weather to `set_timer`."},
    user("Bergen?"),
    assistant(call("get_weather", city="Bergen"), content="I will use get_weather."),
    {"role": "tool", "name": "get_weather", "content": "get_weather says: rain"},
    user("And Oslo?"),
    assistant(call("get_weather", city="Oslo")),
]


def run(data, out, agent, **settings):
    return evaluate(Evaluation(data=str(data), model="scripted", out=str(out), **settings), agent)


def asked_of(dataset, out, **settings):
    asked = []

    def agent(request):
        asked.append(json.dumps([write_messages(request.messages), write_tools(request.tools)]))
        return reply()

    run(dataset.folder, out, agent, **settings)
    return asked


@pytest.mark.parametrize("arguments", [True, False])
def test_the_recovered_requests_are_those_of_a_build_that_kept_the_names(tmp_path, arguments):
    records, order = [record(messages=TALK)], {"order": ["shuffle_tools"]}
    kept = build_records(tmp_path / "kept", records, canonicalize=False, perturbations=order)
    labelled = build_records(tmp_path / "labelled", records, canonicalize={"arguments": arguments})
    real, both = asked_of(kept, tmp_path / "a")[:2], asked_of(labelled, tmp_path / "b")
    assert (both[:2], len(both)) == (real, 6)
    assert not any("get_weather" in request for request in both[2:])
    # Through the adapter, the real interface is the canonical side again.
    assert asked_of(labelled, tmp_path / "c", names="canonical") == both[2:]


def test_a_config_with_real_names_gives_them_exactly_even_if_it_is_not_asked_for(tmp_path):
    bare = {"name": "get_weather", "description": "", "parameters": {"properties": {"city": {}}}}
    dataset = build_records(tmp_path, [record(tools=[bare])], suite="rewording")
    _, (shown,) = json.loads(asked_of(dataset, tmp_path / "run", perturbation="twins")[0])
    assert (shown["function"]["name"], shown["function"]["description"]) == ("get_weather", "")


def test_the_price_of_canonical_names_shows_in_a_comparison(tmp_path):
    data = build_records(tmp_path, [record(f"Oslo, hour {n}?") for n in range(5)]).folder

    def needs_names(request):
        return reply(call("get_weather", city="Oslo")) if request.tools[0].name == "get_weather" else reply()

    before = run(data, tmp_path / "before", needs_names)
    assert [line(before, name).accuracy.value for name in ("original", "original:canonical")] == [1, 0]
    assert line(before, "twins").baseline.value == 0
    run(data, tmp_path / "after", needs_names, names="canonical")
    found = compare({name: tmp_path / name for name in ("before", "after")})
    assert [(row.name, row.scores["after"].difference.value) for row in found.rows["call"][:2]] == [
        ("original", -1),
        ("original:canonical", 0),
    ]


def test_a_version_1_run_keeps_its_results_and_is_paired_as_canonical(tmp_path):
    old, data = shutil.copytree(STORED / "run-v1", tmp_path / "old"), STORED / "dataset-v1"
    was = pq.read_table(old / "results.parquet")
    canonical = line(regrade(old, data), "original").accuracy
    assert pq.read_table(old / "results.parquet", columns=was.column_names).to_pylist() == was.to_pylist()

    run(data, tmp_path / "new", lambda _: reply())
    for arms in ({"old": old, "new": tmp_path / "new"}, {"new": tmp_path / "new", "old": old}):
        found = compare(arms)
        assert "original" not in [row.name for row in found.rows["call"]]
        assert line(found, "original:canonical").scores["old"].accuracy == canonical

    asked = []
    resumed = run(data, old, lambda request: asked.append(request) or reply(), reuse=True)
    assert asked and all(request.tools[0].name != "function_01" for request in asked)
    assert line(resumed, "original:canonical").accuracy == canonical
    assert line(resumed, "original").accuracy.value == 0


def test_a_local_run_goes_on_in_its_own_precision(tmp_path, monkeypatch):
    tiny.save(tmp_path / "model")
    data = build_records(tmp_path, [record("One"), record("Two")]).folder
    settings = {
        "data": str(data),
        "model": str(tmp_path / "model"),
        "mode": "choice",
        "out": str(tmp_path / "a"),
    }
    evaluate(Evaluation(**settings, limit=1, precision="fp32"))
    monkeypatch.setattr(local, "choose_precision", lambda _: "bf16")
    assert evaluate(Evaluation(**settings)).run.asking.precision == "fp32"
