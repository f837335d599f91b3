import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from cipr.core import CiprError, Pair
from cipr.episodes.asking import AGENT, answered
from cipr.episodes.registry import load_environment, load_tasks
from cipr.episodes.runner import Perturbation, play
from cipr.evaluator.cli import main
from cipr.pipeline import build
from cipr.pipeline.paraphrases import with_table
from cipr.transforms import Paraphrase, perturb
from cipr.transforms.paraphrases import lost
from helpers import all_rows, context, obj, record, reply, sample, text, tool, write_jsonl
from scripted import completion, endpoint

TABLE = {
    "Is it raining in Oslo?": "Does Oslo have rain?",
    "Weather in a city.": "A town's weather.",
    "Start a countdown.": "Count down.",
    "Which city.": "The town.",
    "How long.": "The span.",
}


@pytest.mark.parametrize(
    ("part", "changed"),
    [("request", [*TABLE][:1]), ("tools", [*TABLE][1:3]), ("arguments", [*TABLE][3:])],
)
def test_only_the_named_field_changes(part, changed):
    expected = json.dumps(record())
    for old in changed:
        expected = expected.replace(old, TABLE[old])
    assert perturb(sample(), [Paraphrase(part, TABLE)], context()) == (sample(**json.loads(expected)), [])


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("Wait 15 minutes.", "Wait a quarter of an hour.", "a number"),
        ("Add 5.", "Add 15, or 5.5.", "a number"),
        ("Cool to -5.", "Cool to 5.", "a number"),
        ("Meet on 2026-03-04.", "Meet on 2026-04-03.", "a number"),
        ("Say 'it's late' to Bo.", "Tell Bo that it's late.", "a quoted string"),
        ("Use `sort`.", "Use sort.", "a quoted string"),
        ("Open notes.txt.", "Open the notes.", "an identifier"),
        ("Call getUser.", "Call get user.", "an identifier"),
        ("Mail bo@ex.org", "Mail Bo", "an identifier"),
        ("Go to Oslo.", "Go to the capital.", "a reference value"),
        ("去北京吧", "去首都吧", "a reference value"),
        ("Will it rain?", "It will rain.", "a question mark"),
        ("Hello.", " ", "everything"),
        ("Don't wait, it's real-time, e.g. for Bo's tools.", "Hurry: it is live, say for Bo.", None),
        (
            'Tag "a b", then pay $1,200.50 in oslo.',
            "In Oslo, after tagging 'a b', pay 1,200.50 dollars.",
            None,
        ),
    ],
)
def test_what_a_paraphrase_must_keep(old, new, kind):
    assert lost(old, new, ["Oslo", "北京", "ls"]) == kind


@settings(max_examples=50)
@given(st.text("ab1.-_ '\"`\n\\(", min_size=1), st.lists(st.text("a1.( ", min_size=1), max_size=2))
def test_a_text_loses_nothing_of_itself(written, values):
    assert lost(written, written, values) == (None if written.strip() else "everything")


def test_a_sample_is_skipped_where_the_table_lacks_a_text_or_loses_a_value():
    units = tool("get_weather", city=obj({"unit": text("In celsius by default.") | {"default": "celsius"}}))
    for source, step in [
        (sample(), Paraphrase("tools", {"Weather in a city.": "A town's weather."})),
        (sample(), Paraphrase("request", {"Is it raining in Oslo?": "Is it raining there?"})),
        (sample(tools=[units]), Paraphrase("arguments", {"In celsius by default.": "The unit."})),
    ]:
        assert perturb(source, [step], context()) == (source, ["paraphrase"])


def writer(body, _):
    """It drops every digit."""
    given = body["messages"][0]["content"].partition("<text>\n")[2].removesuffix("\n</text>")
    written = "Well: " + "".join(letter for letter in given if not letter.isdigit())
    return completion(f"Sure!\n```json\n{json.dumps({'paraphrase': written})}\n```")


def filled(source, table, script=writer):
    with endpoint(script) as server:
        flags = [
            "--model",
            "stub",
            "--endpoint",
            server.url,
            "--table",
            str(table),
            "--retries",
            "0",
            "--json",
        ]
        result = CliRunner().invoke(main, ["paraphrase", str(source), *flags])
    return result, len(server.requests)


def test_a_table_is_filled_once_and_builds_follow_it(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [record(), record("Rain in Oslo at 5?")])
    manifest, table = tmp_path / "m.yaml", tmp_path / "paraphrases.json"
    manifest.write_text("{sources: [in.jsonl], perturbations: {}, suite: paraphrases}")
    with pytest.raises(CiprError, match="`cipr-eval paraphrase` writes one"):
        build(manifest, tmp_path / "out")

    def refusing(body, handler):
        return handler.send(400, "no") if "How long." in str(body) else writer(body, handler)

    result, asked = filled(manifest, table, refusing)
    assert (result.exit_code, json.loads(result.stdout)["missing"], asked) == (1, 1, 5 + 3)
    result, asked = filled(manifest, table)
    assert json.loads(result.stdout) == {"paraphrased": 5, "refused": {"it loses a number": 1}, "missing": 0}
    assert asked == 1

    def requests():
        rows = all_rows(build(manifest, tmp_path / "out", workers=1), "paraphrase-request")
        return [(Pair.from_row(row).perturbed.messages[0].content, row["skipped"]) for row in rows]

    assert requests() == [("Well: Is it raining in Oslo?", []), ("Rain in Oslo at 5?", ["paraphrase"])]
    table.write_text(table.read_text().replace("Well:", "So:"))
    assert requests()[0] == ("So: Is it raining in Oslo?", [])
    table.write_text('{"format_version": 2}')
    assert "upgrade" in filled(manifest, table)[0].stderr


OWN = """
from cipr.episodes import Environment, Score, Task
from helpers import sample

class Own(Environment):
    def tasks(self): return [Task("rain", sample())]
    def reset(self, task): pass
    def step(self, call): pass
    def score(self, real): return Score(1)
"""


def test_an_episode_shows_the_paraphrases(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    name = f"{tmp_path}/own.py:Own"
    assert filled(name, tmp_path / "paraphrases.json")[0].exit_code == 0
    steps = tuple(with_table(Paraphrase(part), tmp_path) for part in ("request", "tools"))
    (task,) = load_tasks(environments := load_environment(name))
    played = answered(
        play(task, environments, Perturbation(steps=steps)), {AGENT: lambda _: reply(content="No.")}
    )
    assert (played.shown.messages[0].content, played.shown.tools[0].description) == (
        "Well: Is it raining in Oslo?",
        "Well: Weather in a city.",
    )
    assert played.real.messages[0].content == "Is it raining in Oslo?"
