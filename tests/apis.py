"""Responses and Messages as their references describe them, written without cipr's codecs."""

import asyncio
import functools
import itertools
import json

import agents
import anthropic
import openai
import pydantic
from openai.types import responses


def cut(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def events_in(text):
    blocks = [
        dict(line.split(": ", 1) for line in block.splitlines())
        for block in text.split("\n\n")
        if block.strip()
    ]
    events = [json.loads(block["data"]) for block in blocks]
    assert [block["event"] for block in blocks] == [event["type"] for event in events]
    return events


def run_agent(agent, question, url, stream):
    """With the OpenAI Agents SDK. Returns its answer, and all the text that was streamed."""

    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key="client-key") as client:
            config = agents.RunConfig(
                model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True
            )
            if not stream:
                return (await agents.Runner.run(agent, question, run_config=config)).final_output, ""
            result = agents.Runner.run_streamed(agent, question, run_config=config)
            events = [each.data async for each in result.stream_events() if each.type == "raw_response_event"]
            return result.final_output, "".join(
                e.delta for e in events if e.type == "response.output_text.delta"
            )

    return asyncio.run(run())


@functools.cache
def _adapter(kind):
    return pydantic.TypeAdapter(kind)


class Messages:
    route, history, output, system = "/messages", "messages", "content", "system"

    def tool(self, chat):
        function = chat["function"]
        return {
            "name": function["name"],
            "description": function["description"],
            "input_schema": function["parameters"],
        }

    def choice(self, name):
        return {"type": "tool", "name": name}

    def text(self, text):
        return {"type": "text", "text": text}

    def thought(self, text, seal=""):
        return {"type": "thinking", "thinking": text, "signature": seal}

    def call(self, name, arguments, call_id="c1"):
        return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}

    def result(self, text, call_id="c1"):
        return {"type": "tool_result", "tool_use_id": call_id, "content": text}

    def turn(self, said, results):
        return [{"role": "assistant", "content": said}, {"role": "user", "content": results}]

    def request(self, history, tools, **fields):
        return {
            "model": "m",
            "max_tokens": 99,
            "messages": history,
            "tools": list(map(self.tool, tools)),
        } | fields

    def reply(self, items, request=None):
        reason = "tool_use" if any(item["type"] == "tool_use" for item in items) else "end_turn"
        usage = {"input_tokens": 7, "output_tokens": 3}
        known = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": items}
        return known | {"stop_reason": reason, "stop_sequence": None, "usage": usage}

    def events(self, reply, size=1):
        yield {"type": "message_start", "message": reply | {"content": [], "stop_reason": None}}
        for index, item in enumerate(reply["content"]):
            kind, empty, deltas = item["type"], {}, []
            if kind in ("text", "thinking"):
                empty = (
                    {kind: ""}
                    | dict.fromkeys(item.keys() & {"signature"}, "")
                    | dict.fromkeys(item.keys() & {"citations"})
                )
                deltas = [{"type": "citations_delta", "citation": each} for each in item.get("citations", ())]
                deltas += [{"type": f"{kind}_delta", kind: piece} for piece in cut(item[kind], size)]
                deltas += (
                    [{"type": "signature_delta", "signature": item["signature"]}]
                    if "signature" in item
                    else []
                )
            elif kind.endswith("tool_use"):
                empty, pieces = {"input": {}}, ["", *cut(json.dumps(item["input"]), size)]
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            yield {"type": "content_block_start", "index": index, "content_block": item | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        ending = {key: reply[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": ending, "usage": reply["usage"]}
        yield {"type": "message_stop"}

    def assembled(self, events):
        (start, *between, ending, stop), is_open = events, False
        assert (start["type"], stop["type"]) == ("message_start", "message_stop")
        blocks = []
        for event in between:
            assert is_open == (event["type"] != "content_block_start")
            is_open, delta = event["type"] != "content_block_stop", event.get("delta", {})
            if "content_block" in event:
                blocks.append(dict(event["content_block"]))
                text = ""
            assert event["index"] == len(blocks) - 1
            for key in delta.keys() & {"text", "thinking", "signature"}:
                blocks[-1][key] += delta[key]
            if "citation" in delta:
                blocks[-1]["citations"] = [*(blocks[-1]["citations"] or ()), delta["citation"]]
            text += delta.get("partial_json", "")
            if text and not is_open:
                blocks[-1]["input"] = json.loads(text)
        assert not is_open
        others = {key: value for key, value in ending.items() if key not in ("type", "delta")}
        return start["message"] | ending["delta"] | others | {"content": blocks}

    def validate(self, reply, events=()):
        anthropic.types.Message.model_validate(reply, strict=True)
        for event in events:
            _adapter(anthropic.types.RawMessageStreamEvent).validate_python(event, strict=True)

    def said(self, reply):
        """Reasoning, text and calls."""
        texts = ("".join(item.get(key, "") for item in reply["content"]) for key in ("thinking", "text"))
        return *texts, [
            (item["name"], item["input"]) for item in reply["content"] if item["type"] == "tool_use"
        ]

    def error(self, body):
        return anthropic.types.ErrorResponse.model_validate(body).error.message

    def client(self, url):
        return anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="client-key")

    def ask(self, client, request, stream):
        """Through the official client. Returns the items as it gives them, and the reply as JSON."""
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
        return reply.content, reply.model_dump(exclude_none=True)


class Responses:
    route, history, output, system = "/responses", "input", "output", "instructions"
    _numbers = itertools.count()

    def tool(self, chat):
        return {"type": "function"} | chat["function"]

    def choice(self, name):
        return {"type": "function", "name": name}

    def text(self, text):
        part = {"type": "output_text", "text": text, "annotations": []}
        known = {
            "type": "message",
            "id": f"msg_{next(self._numbers)}",
            "role": "assistant",
            "status": "completed",
        }
        return known | {"content": [part]}

    def thought(self, text, seal=""):
        known = {
            "type": "reasoning",
            "id": f"rs_{next(self._numbers)}",
            "summary": [],
            "encrypted_content": seal,
        }
        return known | {"content": [{"type": "reasoning_text", "text": text}]}

    def call(self, name, arguments, call_id="c1"):
        known = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "status": "completed"}
        return known | {"name": name, "arguments": json.dumps(arguments)}

    def result(self, text, call_id="c1"):
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def turn(self, said, results):
        return [*said, *results]

    def request(self, history, tools, **fields):
        return {"model": "m", "input": history, "tools": list(map(self.tool, tools))} | fields

    def reply(self, items, request=None):
        echo = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "instructions": None}
        known = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "status": "completed"}
        return (
            known | {key: (request or {}).get(key, value) for key, value in echo.items()} | {"output": items}
        )

    def events(self, reply, size=1):
        for number, event in enumerate(self._events(reply, size)):
            yield event | {"type": f"response.{event['type']}", "sequence_number": number}

    def _events(self, reply, size):
        yield {"type": "created", "response": reply | {"output": [], "status": "in_progress"}}
        for index, item in enumerate(reply["output"]):
            at = {"item_id": item["id"], "output_index": index}
            empty = {
                key: type(item[key])()
                for key in item.keys() & {"content", "summary", "arguments", "encrypted_content"}
            }
            yield {"type": "output_item.added", "output_index": index, "item": item | empty}
            for key, stem in (("content", "content_part"), ("summary", "reasoning_summary_part")):
                for number, part in enumerate(item.get(key, ())):
                    own, kind = (
                        at | {f"{key}_index": number},
                        part["type"].replace("summary", "reasoning_summary"),
                    )
                    field = "refusal" if kind == "refusal" else "text"
                    yield {"type": f"{stem}.added", "part": part | {field: ""}} | own
                    yield from (
                        {"type": f"{kind}.delta", "delta": p, "logprobs": []} | own
                        for p in cut(part[field], size)
                    )
                    for place, cited in enumerate(part.get("annotations", ())):
                        yield {
                            "type": f"{kind}.annotation.added",
                            "annotation": cited,
                            "annotation_index": place,
                        } | own
                    yield {"type": f"{kind}.done", field: part[field], "logprobs": []} | own
                    yield {"type": f"{stem}.done", "part": part} | own
            if item["type"] == "function_call":
                yield from (
                    {"type": "function_call_arguments.delta", "delta": p} | at
                    for p in cut(item["arguments"], size)
                )
                yield {
                    "type": "function_call_arguments.done",
                    "name": item["name"],
                    "arguments": item["arguments"],
                } | at
            elif item["type"] == "web_search_call":
                yield {"type": "web_search_call.searching"} | at
            yield {"type": "output_item.done", "output_index": index, "item": item}
        yield {"type": reply["status"], "response": reply}

    def assembled(self, events):
        """The last event's reply, which all the others must agree with."""
        reply, texts, ended = events[-1]["response"], {}, set()
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert (events[0]["type"], events[0]["response"]["id"]) == ("response.created", reply["id"])
        for step in ("added", "done"):
            found = [event for event in events if event["type"] == f"response.output_item.{step}"]
            assert [(e["output_index"], e["item"]["id"]) for e in found] == [
                (n, i["id"]) for n, i in enumerate(reply["output"])
            ]
        assert [event["item"] for event in found] == reply["output"]
        for event in (event for event in events if "item_id" in event):
            item, key = (
                reply["output"][event["output_index"]],
                "summary" if "summary_index" in event else "content",
            )
            place = item["id"], key, event.get(f"{key}_index")
            whole = item if place[2] is None else item[key][place[2]]
            assert event["item_id"] == item["id"]
            if "delta" in event:
                assert place not in ended
                texts[place] = texts.get(place, "") + event["delta"]
            elif event["type"].endswith("part.done"):
                assert event["part"] == whole
            elif event["type"].endswith(".done"):
                (field,) = event.keys() & {"text", "refusal", "arguments"}
                assert texts.get(place, "") == event[field] == whole[field]
                ended.add(place)
        assert ended >= texts.keys()
        return reply

    def validate(self, reply, events=()):
        responses.Response.model_validate(reply, strict=True)
        for event in events:
            _adapter(_event_types()[event["type"]]).validate_python(event, strict=True)

    def said(self, reply):
        def texts(kind):
            items = (item for item in reply["output"] if item["type"] == kind)
            return "".join(part.get("text", "") for item in items for part in item.get("content") or ())

        calls = [item for item in reply["output"] if item["type"] == "function_call"]
        return texts("reasoning"), texts("message"), [(c["name"], json.loads(c["arguments"])) for c in calls]

    def error(self, body):
        assert body["error"].keys() >= {"message", "type", "param", "code"}
        return body["error"]["message"]

    def client(self, url):
        return openai.OpenAI(base_url=url, api_key="client-key")

    def ask(self, client, request, stream):
        if stream:
            with client.responses.stream(**request) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**request)
        return reply.output, reply.to_dict(warnings=False)


@functools.cache
def _event_types():
    kinds = responses.ResponseStreamEvent.__origin__.__args__
    return {kind.model_fields["type"].annotation.__args__[0]: kind for kind in kinds}


MESSAGES, RESPONSES = Messages(), Responses()
APIS = {"messages": MESSAGES, "responses": RESPONSES}
