"""Streams through the proxy, as the official client reads them."""

import json
import threading
from http.client import HTTPConnection

import anyio
import httpx2
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cipr.core import NOTATIONS, Message
from cipr.core.replies import ReplyParser
from cipr.serving import Adapter
from cipr.serving.stream import StreamBuffer
from helpers import LABELS, call, reply, sample, text, tool, user
from scripted import chunk, completion

START, STOP = chunk(role="assistant"), chunk("stop")
EXCHANGE = Adapter(LABELS).adapt(sample())


def piece(index=0, id=None, **function):
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_every_split_point_of_a_label(serve_labelled, field):
    said = "function_01(arg_01) my_function_02 function_021 function_02.x 用function_02."
    real = "get_weather(city) my_function_02 function_021 function_02.x 用set_timer."
    served = serve_labelled()
    for parts in [*([said[:n], said[n:]] for n in range(len(said) + 1)), list(said)]:
        served.reply_with([START, *(chunk(**{field: part}) for part in parts), STOP])
        assert "".join(served.turn(stream=True)[:2]) == real


def test_every_split_point_of_a_refusal(serve):
    said, served = "Not with function_01.", serve()
    served.reply_with({"choices": [{"message": {"role": "assistant", "refusal": said}}]})
    assert served.choices()[0].message.refusal == "Not with get_weather."
    for n in range(len(said) + 1):
        served.reply_with([START, chunk(refusal=said[:n]), chunk(refusal=said[n:]), STOP])
        assert served.choices(stream=True)[0].message.refusal == "Not with get_weather."


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_details_make_the_round_trip_and_signed_ones_stay(serve_labelled, stream):
    def detail(index, kind="text", **fields):
        return {"type": f"reasoning.{kind}", "index": index, **fields}

    said = [
        detail(0, text="Use function_02 with arg_01."),
        detail(1, "summary", summary="Not function_01."),
        detail(2, text="Signed function_01.", signature="s"),
        detail(3, "encrypted", data="function_01"),
    ]
    pieces = [
        *(detail(0, text=part) for part in ("Use function_0", "2 with arg_01.")),
        said[1],
        detail(2, text="Signed function_01.", signature=None),
        detail(2, signature="s"),
        said[3],
    ]
    calls = [{"index": 0, "id": "a", "function": {"name": "function_02", "arguments": '{"arg_01": 5}'}}]
    whole = {"choices": [{"message": {"role": "assistant", "reasoning_details": said, "tool_calls": calls}}]}
    chunks = [START, *(chunk(reasoning_details=[each]) for each in pieces), chunk("stop", tool_calls=calls)]
    served = serve_labelled()
    served.reply_with(chunks if stream else whole, completion("Done."))
    tools = [tool("get_weather", city=text("Where.")), tool("set_timer", run_for=text("How long."))]
    message = served.choices(stream, tools=tools)[0].message
    real = [detail(0, text="Use set_timer with run_for."), detail(1, "summary", summary="Not get_weather.")]
    assert message.reasoning_details == [*real, *said[2:]]

    earlier = message.to_dict() | {"refusal": "Not get_weather."}
    served.create(messages=[user("Hi"), earlier], tools=tools)
    sent = served.sent[1]["messages"][1]
    assert (sent["reasoning_details"], sent["refusal"]) == (said, "Not function_01.")


def test_asides_of_another_shape_pass_through(serve):
    served, odd = serve(), {"refusal": {"why": "function_01"}, "reasoning_details": "function_01"}
    served.reply_with({"choices": [{"message": {"content": "Hi", **odd}}]})
    assert served.post().json()["choices"][0]["message"] == {"content": "Hi", **odd}


def test_every_split_point_of_a_call(serve_labelled):
    name, arguments, served = "function_01", '{"arg_01": "function_02"}', serve_labelled()
    for n in range(len(name + arguments) + 1):
        rest = max(0, n - len(name))
        pieces = [
            piece(id="a", name=name[:n], arguments=arguments[:rest]),
            piece(1, "b", name="function_02", arguments="{}"),
            piece(name=name[n:], arguments=arguments[rest:]),
        ]
        served.reply_with([START, chunk(reasoning_content="So arg_01"), *pieces, chunk("tool_calls")])
        calls = [("get_weather", {"city": "set_timer"}), ("set_timer", {})]
        assert served.turn(stream=True) == ("So arg_01", "", calls)  # the two tools disagree on it


def test_an_argument_waits_for_the_call_that_gives_it_meaning(serve_labelled):
    served = serve_labelled()
    served.reply_with([START, chunk(reasoning="Set arg_01 to 5."), piece(0, "a", name="function_02"), STOP])
    deltas = [each.choices[0].delta for each in served.create(stream=True)]
    assert [getattr(delta, "reasoning", None) for delta in deltas] == [None, "Set ", None, "minutes to 5."]


def test_an_argument_in_reasoning_waits_even_if_text_comes_before_the_call(serve_labelled):
    served, texts = serve_labelled(), [chunk(reasoning_content="Set arg_01."), chunk(content="One moment.")]
    served.reply_with([START, *texts, piece(0, "a", name="function_02"), STOP])
    assert served.turn(stream=True)[:2] == ("Set minutes.", "One moment.")


def test_other_reasoning_is_all_sent_before_the_answer(serve):
    served = serve()
    served.reply_with([chunk(reasoning="Not function_01"), chunk(content="No."), STOP])
    deltas = [each.choices[0].delta for each in served.create(stream=True)]
    assert [getattr(delta, "reasoning", None) for delta in deltas] == ["Not ", "get_weather", None]


@pytest.mark.parametrize("last", [[], [STOP]])
def test_a_choice_that_goes_on_after_its_finish_reason(serve, last):
    served, first = serve(), [piece(0, "a", name="function_01"), chunk("tool_calls")]
    served.reply_with([START, *first, chunk(content="function_02"), piece(1, "b", name="function_02"), *last])
    assert served.turn(stream=True) == ("", "set_timer", [("get_weather", {}), ("set_timer", {})])


def test_calls_that_share_an_index_and_a_stream_with_no_reason_to_end(serve):
    served = serve()
    both = [piece(0, name, name=name, arguments="{}") for name in ("function_01", "function_02")]
    served.reply_with([START, chunk(content="function_01"), *both])
    assert served.turn(stream=True) == ("", "get_weather", [("get_weather", {}), ("set_timer", {})])


@pytest.mark.parametrize("notation", NOTATIONS)
def test_a_notation_streams_what_it_gives_whole(serve_labelled, notation):
    turn = reply(call("function_02", arg_01=5), content="[a] <b> function_02").replace(
        reasoning="<tool_call>"
    )
    said, served = NOTATIONS[notation].write_turn(turn), serve_labelled(notation=notation)
    for written in (said, said[: said.rindex("arg_01") + 3]):
        served.reply_with(completion(written), [START, *(chunk(content=c) for c in written), STOP])
        whole = served.turn()
        assert served.turn(stream=True) == whole
        if written == said:
            assert whole == ("<tool_call>", "[a] <b> set_timer", [("set_timer", {"minutes": 5})])
        else:
            assert (whole[1].endswith("arg"), whole[2]) == (True, [])


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"fn_01. '`\\x用", "function_", "function_01", "function_02", "functions."]))
)
def test_text_comes_back_the_same_however_it_arrives(parts):
    buffer, said = StreamBuffer(EXCHANGE.interface), "".join(parts)
    pieces = [buffer.settled(said[:n]) for n in range(len(said) + 1)]
    assert "".join(pieces) + buffer.rest(said, {}) == EXCHANGE.restore(Message("assistant", said)).content


@pytest.mark.parametrize("notation", NOTATIONS.values(), ids=NOTATIONS)
@settings(max_examples=150)
@given(data=st.data(), thinking=st.booleans())
def test_nothing_is_given_out_that_the_whole_text_would_take_back(notation, data, thinking):
    tags = [
        "<think>",
        "</think>",
        "<thinking>",
        "</thinking>",
        "<response>",
        "</response>",
        "<tool_call>",
        "[f(",
        *"a \n<[",
    ]
    said = "".join(data.draw(st.lists(st.sampled_from([*tags, notation.write_turn(reply(call("f")))]))))
    parser = ReplyParser(notation, thinking)
    whole = parser.parse(said, EXCHANGE.request.tools)
    began_in_the_prompt = whole != parser.parse(said, EXCHANGE.request.tools, has_reasoned=True)
    for n in range(len(said) + 1):
        early = parser.parse_partial(said[:n])
        assert whole.reasoning.startswith(early.reasoning)
        if thinking or early.reasoning or not began_in_the_prompt:  # or else nothing has shown it yet
            assert whole.content.startswith(early.content)


def test_reasoning_that_the_prompt_opened(serve):
    served = serve(notation="hermes", thinking="on")
    served.reply_with([START, *(chunk(content=c) for c in "function_01?</think>\nNo."), STOP])
    assert served.turn(stream=True) == ("get_weather?", "No.", [])


@pytest.mark.parametrize("notation", ["auto", "hermes"])
def test_text_flows_before_the_rest_is_written(serve_labelled, notation):
    seen = threading.Event()

    def chunks():
        yield chunk(content="Use function_01, arg_01, func")
        yield chunk("stop", content="tion_02" if seen.wait(20) else " came late")

    stream = serve_labelled(lambda _, handler: handler.stream(chunks()), notation=notation).create(
        stream=True
    )
    assert next(stream).choices[0].delta.content == "Use get_weather, city, "
    seen.set()
    assert [each.choices[0].delta.content for each in stream] == ["set_timer"]


def test_choices_are_kept_apart_and_usage_passes(serve):
    usage = chunk() | {
        "choices": [],
        "usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3},
    }
    parts = [(0, "function_"), (1, "funct"), (0, "01"), (1, "ion_02")]
    chunks = [*(chunk(index=n, content=part) for n, part in parts), chunk("length", 1), STOP, usage]
    served = serve(lambda _, handler: handler.stream(chunks))
    *_, first, second, last = served.create(stream=True, n=2)
    ends = [(c.index, c.delta.content, c.finish_reason) for c in first.choices + second.choices]
    assert (ends, last.usage.total_tokens) == ([(1, "set_timer", "length"), (0, "get_weather", "stop")], 3)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (b'data: {"error": {"message": "out of memory"}}\n\n', "out of memory"),
        (b"data: {nonsense\n\n", "no chat completion: invalid JSON"),
        (b'data: {"choices": [{"delta": 5}]}\n\n', "delta should be an object"),
        (b"", "the upstream failed"),
        (b"\n" * 999, "it broke off"),
    ],
)
def test_a_stream_that_breaks_ends_in_an_error(serve, rest, cause):
    def script(_, handler):
        begun = f"data: {json.dumps(START)}\n\n"
        handler.send(200, (begun + rest.decode())[:999], Content_Type="text/event-stream", Content_Length=999)

    with pytest.raises(openai.APIError, match=cause):
        list(serve(script).create(stream=True))


@pytest.mark.parametrize("fields", [{"stream": True}, {"stream": True, "tools": []}, {}])
def test_a_client_that_leaves_cancels_the_upstream_request(serve, fields):
    asked, closed = threading.Event(), threading.Event()

    def script(_, handler):
        if fields:
            handler.send(200, "", Content_Type="text/event-stream", Content_Length=999)
        asked.set()
        handler.connection.settimeout(30)
        if handler.connection.recv(1) == b"":
            closed.set()

    served = serve(script)
    connection = HTTPConnection("127.0.0.1", httpx2.URL(served.url).port)
    connection.request("POST", "/v1/chat/completions", json.dumps(served.request(**fields)))
    assert asked.wait(20) and not closed.wait(0.2)
    connection.close()
    assert closed.wait(20)


def test_200_streams_with_different_tools_never_cross(serve_labelled):
    together = threading.Barrier(200)

    def chunks(number):
        yield from (chunk(content=f"{number} funct"), piece(0, "c", name="function_01", arguments='{"arg_'))
        together.wait(60)
        yield from (chunk(content="ion_01"), piece(arguments=f'01": {number}}}'), STOP)

    served, found = serve_labelled(lambda body, handler: handler.stream(chunks(body["seed"]))), {}

    async def ask(client, n):
        request = served.request(tools=[tool(f"tool_{n}", **{f"key_{n}": text("")})], seed=n, stream=True)
        deltas = [each.choices[0].delta async for each in await client.chat.completions.create(**request)]
        (made,) = (each.function for delta in deltas for each in delta.tool_calls or ())
        found[n] = "".join(delta.content or "" for delta in deltas), made.name, json.loads(made.arguments)

    async def ask_all():
        async with (
            openai.AsyncOpenAI(base_url=served.url, max_retries=0) as client,
            anyio.create_task_group() as group,
        ):
            for n in range(200):
                group.start_soon(ask, client, n)

    anyio.run(ask_all)
    assert found == {n: (f"{n} tool_{n}", f"tool_{n}", {f"key_{n}": n}) for n in range(200)}
