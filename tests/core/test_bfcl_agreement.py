"""Our grader against the official checker, and each place where they differ on purpose."""

import itertools
import json
import random
from collections import Counter

import pytest

import official
from cipr.core import Call, Message, Tool, grade
from cipr.core.grading import FAILURES

MUTATIONS_OF_EACH = 24
ODD_VALUES = ["", "other", "7", 7, 7.5, -1, 0, 1.0, True, False, None, [], [1], ["a"], [1.5], {}, {"k": 1}]


def ours(item, calls):
    return grade(item.sample, Message("assistant", calls=tuple(calls)))


def reference(item):
    return list(item.sample.messages[-1].calls)


def source_text(value, language, kind, items=None, style=0):
    """A value as Java or JavaScript source."""

    def nested(inner):
        return (
            json.dumps(inner, ensure_ascii=False)
            if isinstance(inner, str)
            else source_text(inner, language, items)
        )

    if isinstance(value, str):
        return value
    if isinstance(value, list):
        body = ", ".join(map(nested, value))
        if language == "javascript":
            return f"new Array({body})" if style else f"[{body}]"
        if kind == "Array":
            return f"new Object[]{{{body}}}"
        adds = " ".join(f"add({nested(each)});" for each in value)
        return f"new ArrayList<>() {{{{ {adds} }}}}" if style else f"new ArrayList<>(Arrays.asList({body}))"
    if isinstance(value, dict) and language == "java":
        puts = " ".join(f'put("{key}", {nested(each)});' for key, each in value.items())
        return f"new HashMap<String, Object>() {{{{ {puts} }}}}"
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{json.dumps(k) if style else k}: {nested(v)}" for k, v in value.items()) + "}"
        )
    suffix = {("java", "long"): "L", ("java", "float"): "f", ("javascript", "Bigint"): "n"}
    return json.dumps(value) + suffix.get((language, kind), "") * (style < 2)


def as_bfcl_asks(item, calls, style=0):
    if item.language == "python":
        return calls
    schemas = item.tools[0]["parameters"]["properties"]

    def text(key, value):
        schema = schemas.get(key, {})
        return source_text(
            value, item.language, schema.get("type"), schema.get("items", {}).get("type"), style
        )

    return [call.replace(arguments={k: text(k, v) for k, v in call.arguments.items()}) for call in calls]


def changed(value, rng):
    if isinstance(value, dict) and value:
        key = rng.choice(list(value))
        rest = {k: v for k, v in value.items() if k != key}
        return rng.choice([rest, value | {"more": 1}, value | {key: changed(value[key], rng)}])
    if isinstance(value, list) and value:
        return rng.choice([value[::-1], value[1:], value * 2, [changed(value[0], rng), *value[1:]]])
    if isinstance(value, str):
        spellings = [
            value.upper(),
            value.replace(" ", "_"),
            f" {value}.",
            f"{value}\t",
            f"'{value}'",
            value[1:],
        ]
        return rng.choice(spellings)
    if isinstance(value, bool):
        return rng.choice([not value, int(value), str(value)])
    if isinstance(value, int | float):
        return rng.choice([value + 1, float(value), int(value), str(value), -value])
    return rng.choice(ODD_VALUES)


def mutated(item, rng):
    calls = reference(item)
    place = rng.randrange(len(calls))
    call, accepted = calls[place], next(iter(item.truth[place].values()))
    declared = next(t for t in item.tools if t["name"] == call.name)["parameters"]["properties"]
    key = rng.choice([*call.arguments] or ["none"])
    any_key = rng.choice([*declared, *accepted] or ["none"])
    others = calls[:place] + calls[place + 1 :]

    def giving(**arguments):
        return [*calls[:place], call.replace(arguments=call.arguments | arguments), *calls[place + 1 :]]

    return rng.choice(
        [
            others,
            [*calls, call],
            rng.sample(calls, len(calls)),
            [*others, rng.choice(calls)],
            [*others, call.replace(name=rng.choice([call.name.upper(), *(t["name"] for t in item.tools)]))],
            [*others, call.replace(arguments={k: v for k, v in call.arguments.items() if k != key})],
            [
                *others,
                call.replace(arguments={k: v for k, v in call.arguments.items() if "" not in accepted[k]}),
            ],
            giving(surplus=1),
            giving(**{any_key: rng.choice(ODD_VALUES)}),
            giving(**{any_key: rng.choice(accepted.get(any_key) or [1])}),
            *(giving(**{key: changed(call.arguments.get(key), rng)}) for _ in range(4)),
        ]
    )


def test_verdicts_agree_on_every_reference_and_its_mutations():
    assert len(official.items()) == 2501
    failures, differences = Counter(), Counter()
    for item in official.items().values():
        rng = random.Random(item.id)
        mutations = (
            as_bfcl_asks(item, mutated(item, rng), rng.randrange(3)) for _ in range(MUTATIONS_OF_EACH)
        )
        for calls in (as_bfcl_asks(item, reference(item)), *mutations):
            verdict = ours(item, calls)
            failures[verdict.failure] += 1
            passes = item.passes(calls)
            if verdict.correct != passes and item.id == "simple_java_64":
                differences["a plain value in the answer"] += 1
            elif verdict.correct and not passes and len(calls) > 1:
                assert any(map(item.passes, itertools.permutations(calls))), (item.id, calls)
                differences["greedy matching"] += 1
            else:
                assert verdict.correct == passes, (item.id, calls, verdict)
    assert differences == {"a plain value in the answer": 16, "greedy matching": 2}
    # The mutations reach every rule, and many are right answers.
    reached = set(FAILURES) - {"malformed_output", "needless_call", "twin", "decoy", "distractor"}
    assert min(failures[failure] for failure in reached) > 500
    assert failures[None] > 15_000


def test_only_the_references_that_cannot_pass_fail():
    failing = {item.id for item in official.items().values() if not ours(item, reference(item)).correct}
    assert failing == {
        "live_simple_106-63-0",
        "live_simple_112-68-0",
        "live_multiple_862-181-3",
        "live_multiple_964-207-0",
    }


def test_parallel_calls_pass_in_any_order():
    item = official.items()["parallel_178"]
    choices = [
        [
            Call(name, dict(zip(accepted, values, strict=True)))
            for values in itertools.product(*accepted.values())
        ]
        for entry in item.truth
        for name, accepted in entry.items()
    ]
    # Each of the 2,592 right answers takes the next of the 24 orders.
    answers = zip(itertools.product(*choices), itertools.cycle(itertools.permutations(range(len(choices)))))
    orders = [[calls[place] for place in order] for calls, order in answers]
    assert all(ours(item, order).correct for order in orders)
    assert not all(map(item.passes, orders))


def test_a_tool_declared_first_changes_nothing():
    item = official.items()["simple_python_0"]
    other = official.items()["simple_python_1"].tools[0]
    assert not item.passes(reference(item), [other, *item.tools])
    crowded = item.sample.replace(tools=(Tool(other["name"], "", other["parameters"]), *item.sample.tools))
    assert grade(crowded, item.sample.messages[-1]).correct


@pytest.mark.parametrize("name", ["simple_java_1", "simple_javascript_11"])
def test_java_and_javascript_also_take_json_values(name):
    item = official.items()[name]
    assert ours(item, reference(item)).correct
    assert not item.passes(reference(item))


def test_a_plain_value_in_an_answers_object_is_accepted():
    item = official.items()["simple_java_64"]
    calls = as_bfcl_asks(item, reference(item))
    assert ours(item, calls).correct
    assert not item.passes(calls)
    empty = [call.replace(arguments=call.arguments | {"meta": "new HashMap<>()"}) for call in calls]
    assert item.passes(empty)
    assert ours(item, empty).failure == "wrong_value"
