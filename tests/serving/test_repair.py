"""Repair at the proxy."""

import json
import time

import pytest

from cipr.core import NOTATIONS, Call, Tool
from cipr.serving.repair import validate
from helpers import call, obj, reply, text
from scripted import chunk, completion, endpoint

OSLO, FIVE = ("function_01", '{"arg_01": "Oslo"}'), ("function_02", '{"arg_01": 5}')
WORDY, INVENTED = ("function_02", '{"arg_01": "five"}'), ("timer", '{"arg_01": 5}')
TIMER_CALL = ("set_timer", {"minutes": 5})


def calling(*calls, **fields):
    return completion(calls=calls, usage={"prompt_tokens": 10, "completion_tokens": 1}, **fields)


def offered(body):
    return [tool["function"]["name"] for tool in body["tools"]]


@pytest.mark.parametrize(
    ("schema", "arguments", "found"),
    [
        (obj({"a": text("")}, required=["a"]), {"b": 1}, [("unknown_field", ""), ("missing_field", "")]),
        (obj({"a": text("")}, additionalProperties=False), {"b": 1}, [("unknown_field", "")]),
        (obj({"a": text("")}, additionalProperties={}), {"b": 1}, []),
        (obj({}), {"b": 1}, [("unknown_field", "")]),
        (obj({"free": obj({})}), {"free": {"b": 1}}, []),
        (obj({"a": {"items": obj({"b": text("")})}}), {"a": [{}, {"c": 1}]}, [("unknown_field", "/a/1")]),
        ({"allOf": [obj({"a": {}}), obj({"b": {}})]}, {"a": 1, "b": 2}, []),
        (obj({"a": {"type": "integer"}}), {"a": True}, [("type_mismatch", "/a")]),
        (obj({"a": {"enum": ["x"]}}), {"a": "X"}, [("invalid_enum", "/a")]),
        (obj({"a": {"maximum": 3}}), {"a": 4}, [("invalid_value", "/a")]),
        (obj({"a": {"pattern": r"\p{L}"}, "b": {"enum": []}}), {"a": "x", "b": 1}, [("invalid_enum", "/b")]),
        (obj({"pattern": {"type": "string"}}), {"pattern": 1}, [("type_mismatch", "/pattern")]),
        (obj({"a": {"not": {"const": 1}}}), {"a": 1}, [("invalid_value", "/a")]),
        # Leaving out a pattern must not make a valid call invalid.
        (obj({"a": {"not": {"pattern": "y"}}}), {"a": "x"}, []),
        (obj({"a": {"oneOf": [{"pattern": "x"}, {"pattern": "y"}]}}), {"a": "x"}, []),
        (obj({"a": {"if": {"pattern": "y"}, "then": False}}), {"a": "x"}, []),
        (obj({}, patternProperties={"a": {}}, additionalProperties=False), {"a": 1}, []),
    ],
)
def test_faults(schema, arguments, found):
    assert [
        (each.code, each.path) for each in validate(Call("f", arguments), [Tool("f", "", schema)])
    ] == found


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(a+)+$"}, "a" * 28 + "!"),
        ({"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False}, {"a" * 28 + "!": 1}),
        ({"anyOf": [{"type": "array", "items": {"$ref": "#/properties/a"}}] * 8}, [[[[[[1]]]]]]),
    ],
)
def test_no_schema_makes_validation_take_exponential_time(schema, value):
    start = time.process_time()
    found = validate(Call("f", {"a": value}), [Tool("f", "", obj({"a": schema}, required=["b"]))])
    assert ([each.code for each in found], time.process_time() - start < 1) == (["missing_field"], True)


def test_a_remote_schema_is_not_fetched():
    with endpoint(lambda *_: {"type": "string"}) as server:
        assert validate(Call("f", {"a": 1}), [Tool("f", "", obj({"a": {"$ref": server.url}}))]) == []
    assert server.requests == []


@pytest.mark.parametrize(
    "response",
    [calling(OSLO, FIVE), completion("I ran function_02(arg_01=5)."), calling(WORDY, finish_reason="length")],
)
def test_what_needs_no_repair_or_cannot_have_one_passes_untouched(serve_labelled, response):
    plain, mending = serve_labelled(lambda *_: response), serve_labelled(lambda *_: response, repair=True)
    assert (mending.post().text, mending.sent) == (plain.post().text, plain.sent)


def test_one_request_restricted_to_the_tool_and_with_the_errors(serve_labelled):
    served = serve_labelled(repair=True)
    served.reply_with(calling(WORDY, OSLO), calling(OSLO, FIVE))
    response = served.create(n=1, temperature=0.5)
    (choice,), (first, second) = response.choices, served.sent
    assert [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls] == [
        ("c", "set_timer", '{"minutes": 5}'),
        ("c", "get_weather", '{"city": "Oslo"}'),
    ]
    assert (choice.cipr_repair, response.usage.prompt_tokens) == (
        {"repaired": True, "requests": 1, "tokens": 11},
        10,
    )
    assert (offered(second), second["tool_choice"], second["temperature"]) == (
        ["function_02"],
        "required",
        0.5,
    )
    assert second["messages"][:-2] == first["messages"] and "n" not in second
    errors = [{"code": "type_mismatch", "message": "'five' is not of type 'integer'", "path": "/arg_01"}]
    assert json.dumps(errors) in second["messages"][-1]["content"]


@pytest.mark.parametrize("chosen", [completion("It is `function_02`."), calling(WORDY)])
def test_with_no_usable_name_the_tool_is_chosen_first(serve_labelled, chosen):
    served = serve_labelled(repair=True)
    served.reply_with(calling(INVENTED), chosen, calling(FIVE))
    assert served.turn()[2] == [TIMER_CALL]
    assert list(map(offered, served.sent[1:])) == [["function_01", "function_02"], ["function_02"]]


@pytest.mark.parametrize(
    "responses",
    [
        [calling(WORDY), calling(("function_02", "{}"))],
        [calling(WORDY), calling(OSLO)],
        [calling(WORDY), {"error": "busy"}],
        [calling(WORDY), None],
        [calling(WORDY, ("function_01", "{")), calling(FIVE)],
        [calling(INVENTED), completion("none")],
        [calling(INVENTED), completion("function_01, function_02")],
        [calling(INVENTED, INVENTED, WORDY), completion("function_02"), calling(INVENTED)],
    ],
)
def test_a_failed_repair_returns_the_original_after_at_most_two_requests(serve, responses):
    served = serve(repair=True)
    served.reply_with(*responses)
    found = served.post().json()
    note = found["choices"][0].pop("cipr_repair")
    assert (note["repaired"], note["requests"] + 1, len(served.sent)) == (
        False,
        len(responses),
        len(responses),
    )
    assert found == serve(lambda *_: responses[0]).post().json()


def test_a_stream_gets_its_text_at_once_and_only_the_mended_call(serve_labelled):
    served = serve_labelled(repair=True, notation="hermes")
    broken = chunk("stop", content='Wait.\n<tool_call>{"name": "function_02", "arguments": {arg_01: 5}}')
    served.reply_with(
        [broken], completion(NOTATIONS["hermes"].write_turn(reply(call("function_02", arg_01=5))))
    )
    assert served.turn(stream=True, stream_options={"include_usage": True}) == ("", "Wait.", [TIMER_CALL])
    assert served.sent[1].keys() == {"model", "messages", "chat_template_kwargs"}
    assert "malformed_call" in str(served.sent[1]) and "function_01" not in str(served.sent[1])


def test_a_choice_that_finishes_twice_is_repaired_once(serve_labelled):
    served = serve_labelled(repair=True)
    made = chunk("tool_calls", tool_calls=[{"index": 0, "function": {"name": "timer"}}])
    served.reply_with([made, made], completion("function_02"), calling(FIVE))
    assert (served.turn(stream=True)[2], len(served.sent)) == ([TIMER_CALL, ("timer", {})], 3)


def test_a_call_that_was_required_is_asked_for(serve_labelled):
    served = serve_labelled(repair=True)
    served.reply_with(completion("Hello."), completion("function_02"), calling(FIVE))
    assert served.turn(tool_choice="required")[2] == [TIMER_CALL]
    served.reply_with(completion("Hello."), calling(FIVE))
    assert served.turn(tool_choice={"type": "function", "function": {"name": "set_timer"}})[2] == [TIMER_CALL]
