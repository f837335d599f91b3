import json
import random
from functools import partial

import pytest

import overlap
from cipr.core import Message
from cipr.evaluator import Check, Evaluation, check, evaluate
from helpers import assistant, build_records, call, record, tool, user, write_jsonl
from overlap import EQUAL, MISLEADING, VAGUE, catalog, logs, reader


def run(folder, records, agent=reader):
    source = write_jsonl(folder / "source.jsonl", records)
    return check(Check(data=str(source), model="reader", out=str(folder / "run")), agent)


def causes(summary):
    return [(each.cause, each.tools, each.argument) for each in summary.findings]


def test_planted_faults_are_the_findings(tmp_path):
    summary = run(tmp_path, logs(catalog(**EQUAL, **MISLEADING, **VAGUE)))
    assert sorted(causes(summary)) == [
        ("alike_descriptions", ["close_ticket", "open_ticket"], None),
        ("misleading_name", ["order_food_delivered_lunch", "order_lunch"], None),
        ("vague_argument", ["set_timer"], "wait"),
    ]
    stored = json.loads((tmp_path / "run/findings.json").read_text())
    assert [each["tools"] for each in stored] == [each.tools for each in summary.findings]
    assert "function_" not in json.dumps(stored)
    (example, *_), *_ = (each["examples"] for each in stored if each["cause"] == "vague_argument")
    assert example["expected"].endswith('"wait": 300})') and example["answer"].endswith('"wait": 5})')
    assert "Rename order_food_delivered_lunch" in summary.brief() and "held-out" not in summary.brief()

    rows = {row.name: row for row in summary.tools}
    assert (rows["set_timer"].accuracy.value, rows["set_timer"].failed_arguments) == (0, {"wait": 6})
    assert rows["order_lunch"].picked_instead == {"order_food_delivered_lunch": 6}
    assert rows["send_email"].accuracy.low == pytest.approx(6 / (6 + 1.96**2), abs=0.01)  # Wilson's


def test_planted_faults_are_found_from_a_catalog_alone(tmp_path):
    found = causes(run(tmp_path, [catalog(**EQUAL, **MISLEADING)[2:]]))
    assert sorted((cause, set(tools)) for cause, tools, _ in found[:2]) == [
        ("alike_descriptions", {"open_ticket", "close_ticket"}),
        ("misleading_name", {"order_food_delivered_lunch", "order_lunch"}),
    ]


def test_equal_descriptions_are_found_with_a_model_that_needs_names(tmp_path):
    def needy(sample):
        return Message("assistant", "No.") if "function_" in sample.tools[0].name else reader(sample)

    tickets = [each for n, each in enumerate(logs(catalog(**EQUAL), each=2)) if n % 10 in (5, 6)]
    ((cause, tools, _),) = causes(run(tmp_path, tickets, needy))
    assert (cause, set(tools)) == ("alike_descriptions", set(EQUAL["descriptions"]))


def test_a_description_that_claims_the_jobs_of_others(tmp_path):
    claims = {"send_email": "Mail. Find, search drive document file. Erase, move to bin."}
    records = [each for n, each in enumerate(logs(catalog(claims), each=2)) if n % 10 in (1, 2)]

    def by_description(request, tools):
        return max(tools, key=lambda each: len(overlap.words(request) & overlap.words(each.description)))

    assert sorted(causes(run(tmp_path, records, partial(reader, choose=by_description)))) == [
        ("alike_descriptions", [name, "send_email"], None) for name in ("erase_file", "find_file")
    ]


def test_leaning_on_names_shows_over_many_tools_with_one_request_each(tmp_path):
    numbered = catalog({name: f"Job {n}." for n, name in enumerate(overlap.DESK)})
    ((cause, tools, _),) = causes(run(tmp_path, logs(numbered, each=1)))
    assert (cause, len(tools)) == ("leans_on_name", 10)


def test_a_shuffle_of_a_built_dataset_shows_position_too(tmp_path):
    steps = {"mixed": {"steps": ["shuffle_tools"], "canonicalize": False}}
    data = build_records(tmp_path, logs(catalog(), each=8)[::10], perturbations=steps).folder
    settings = Evaluation(data=str(data), model="first", out=str(tmp_path / "run"))
    summary = evaluate(settings, lambda sample: reader(sample.replace(tools=sample.tools[:1])))
    assert [(each.cause, each.tools[0]) for each in summary.findings] == [("position", "send_email")]


def test_a_description_that_says_nothing_leans_on_the_name(tmp_path):
    summary = run(tmp_path, logs(catalog({"get_weather": "Does its job."}), each=3))
    assert causes(summary) == [("leans_on_name", ["get_weather"], None)]
    assert summary.findings[0].advice.startswith("Make the description of get_weather say")
    (row,) = (row for row in summary.tools if row.name == "get_weather")
    assert {name: harm.broke for name, harm in row.hurt_by.items()} == {"original:canonical": 3}


def test_a_model_that_skips_the_end_of_the_list(tmp_path):
    def hasty(sample):
        return reader(sample.replace(tools=sample.tools[:-1]))

    summary = run(tmp_path, logs(catalog(), each=3), hasty)
    assert {each.cause for each in summary.findings} == {"position"}
    assert {"set_timer", "send_email"} <= {name for each in summary.findings for name in each.tools}


def test_a_model_that_takes_the_first_tool_is_one_finding(tmp_path):
    first = partial(reader, choose=lambda _, tools: tools[0])
    (finding,) = run(tmp_path, logs(catalog(), each=1), first).findings
    assert (finding.cause, finding.failing, len(finding.tools)) == ("position", 9, 10)
    assert "whichever tool that was" in finding.evidence


def test_a_tool_that_gets_the_requests_of_equal_descriptions_is_not_blamed(tmp_path):
    def by_description(request, tools):
        return max(tools, key=lambda each: len(overlap.words(request) & overlap.words(each.description)))

    mute = dict.fromkeys(["open_ticket", "close_ticket"], "Does its job.")
    records = [each for n, each in enumerate(logs(catalog(mute), each=3)) if n % 10 in (3, 4, 5, 6)]
    summary = run(tmp_path, records, partial(reader, choose=by_description))
    assert causes(summary)[0] == ("alike_descriptions", ["close_ticket", "open_ticket"], None)
    assert "send_email" not in {name for each in summary.findings for name in each.tools}


def test_slips_do_not_hide_a_misleading_name(tmp_path):
    """Of five requests for lunch, the name draws three, and one slips where it is hidden."""

    def choose(request, tools):
        if tools[0].name.startswith("function_") and request == 'Lunch delivered: "x1"':
            return tools[2]
        if request in ('Lunch delivered: "x1"', 'Lunch delivered: "x3"'):
            return next(each for each in tools if "food" in each.description)
        return overlap.choose(request, tools)

    summary = run(tmp_path, logs(catalog(**MISLEADING), each=5), partial(reader, choose=choose))
    assert causes(summary) == [("misleading_name", ["order_food_delivered_lunch", "order_lunch"], None)]


def test_two_requests_name_no_cause_that_needs_pairs(tmp_path):
    summary = run(tmp_path, logs(catalog(**MISLEADING), each=2))
    assert causes(summary) == [("unclear", ["order_lunch", "order_food_delivered_lunch"], None)]


@pytest.mark.parametrize(
    ("slips", "seeds", "most"), [(0, 1, 0), (0.15, 1, 0), pytest.param(0.15, 40, 2, marks=pytest.mark.slow)]
)
def test_a_clean_catalog_is_given_no_cause(tmp_path, slips, seeds, most):
    alarms = 0
    for seed in range(seeds):
        rng = random.Random(seed)

        def choose(request, tools, rng=rng):
            return rng.choice(tools) if rng.random() < slips else overlap.choose(request, tools)

        summary = run(tmp_path / str(seed), logs(catalog(), each=5), partial(reader, choose=choose))
        alarms += any(each.cause != "unclear" for each in summary.findings)
        assert all(2 * each.failing > each.requests for each in summary.findings if each.cause == "unclear")
    print(f"{alarms} of {seeds} runs name a cause")
    assert alarms <= most


def test_references_that_no_answer_could_pass_are_set_apart(tmp_path):
    count, shade = {"type": "integer"}, {"type": "string", "enum": ["red"]}
    paint = tool("paint", "Paint.", coats=count, shade=shade)
    references = {
        "paint is right": call("paint", coats=2, shade="red"),
        "the grader mends it": call("paint", coats="2", shade="red"),
        "the call of paint has a required argument missing": call("paint", coats=2),
        "the call of paint has a value outside its enum": call("paint", coats=2, shade="teal"),
        "the call of paint has an undeclared argument": call("paint", coats=2, shade="red", gloss=True),
        "the call of paint has a value of the wrong type": call("paint", coats="two", shade="red"),
    }
    records = [record(tools=[paint], messages=[user(k), assistant(v)]) for k, v in references.items()]
    summary = run(tmp_path, records, lambda _: Message("assistant", "No."))
    assert {fault.reason for fault in summary.data_faults} == set(list(references)[2:])
    assert [(row.turns, row.no_call) for row in summary.tools] == [(2, 2)]
    assert [(each.cause, each.requests) for each in summary.findings] == [("unclear", 2)]
    assert "No valid answer could pass 4 references" in str(summary)


@pytest.mark.parametrize(
    ("reply", "remedy"),
    [('<tool_call>{"name": "a", "arguments": {}}</tool_call>', "tool parser"), ("No.", "the description")],
)
def test_calls_that_stay_text_are_not_blamed_on_descriptions(tmp_path, reply, remedy):
    findings = run(tmp_path, logs(catalog(), each=2), lambda _: Message("assistant", reply)).findings
    assert {remedy in each.advice for each in findings} == {True}


def test_a_tool_that_is_called_for_small_talk(tmp_path):
    talk = [record(messages=[user(f'Thanks, "{n}"'), assistant(content="Welcome.")]) for n in range(3)]
    (finding,) = run(tmp_path, talk).findings
    assert finding.evidence == "The model called get_weather in 3 of 3 requests that needed no call."
