"""OpenAI's Responses API, in which messages, reasoning, calls and results are items of one list.

It is translated to Chat Completions and back. In a log, what has no place there is returned under `unread`.
"""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import CiprError
from ..jsontext import Json, as_text, expect, objects, peek, without
from .chat_completions import is_assistant, is_cut_off, is_object, role_of, with_system
from .items import (
    Edit,
    Incoming,
    TextEdit,
    TextKind,
    chat_call,
    chat_content,
    chat_turns,
    chat_usage,
    completion,
    count,
    error_in,
    filled,
    grown,
    new_token,
    refuse_state,
    stateful,
    untranslatable,
)

ROUTE, SYSTEM, HISTORY, OUTPUT = "/responses", "instructions", "input", "output"
CALL_ID, INDEX = "call_id", "output_index"

# What the provider runs is part of the reply. Any other kind of call is run by the application.
PROVIDER_ITEMS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
)

# Left out of a translation.
_HINTS = ("include", "max_tool_calls", "metadata", "safety_identifier", "service_tier", "store", "truncation")
_HINTS_ON_DELIVERY = ("background", "prompt_cache_", "stream_options")
# What a reply repeats of its request, with the defaults. Some may name tools.
_ECHOED: Json = {
    "tools": [],
    "tool_choice": "auto",
    "instructions": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
}
_SETTINGS = ("max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
# By the stem of its events: the list that holds a part, its type, and the key of its text.
_PARTS = {
    "response.reasoning": ("content", "reasoning_text", "text"),  # as Open Responses calls it, only read
    "response.output_text": ("content", "output_text", "text"),
    "response.refusal": ("content", "refusal", "refusal"),
    "response.reasoning_text": ("content", "reasoning_text", "text"),
    "response.reasoning_summary_text": ("summary", "summary_text", "text"),
}
_STEMS = {kind: (stem, key) for stem, (_, kind, key) in _PARTS.items()}
_LISTS = {"content": "response.content_part", "summary": "response.reasoning_summary_part"}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def chat_request(request: Json) -> Json:
    if request.get("previous_response_id"):
        raise CiprError("its earlier turns are on the provider's server, under `previous_response_id`")
    fields, given = without(request, "input", "instructions"), request.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages = _chat_messages(items, "input", fields)
    return fields | {"messages": with_system(request.get("instructions"), messages)}


def chat_reply(items: object, place: str, fields: Json) -> list[Json]:
    """The turns in a response's `output`. What has no place in them is added to the request's `fields`."""
    return _joined(_chat_messages(items, place, fields))


def without_namespaces(fields: Json) -> Json:
    """A namespace's tools stand among the others. A name that is then shared becomes `namespace.name`."""
    if not any(tool.get("type") == "namespace" for tool in peek(fields.get("tools"))):
        return fields
    members = list(_members(objects(fields["tools"], "tools")))
    bearers = Counter(str(tool.get("name")) for _, tool in members)

    def named(space: object, each: Json) -> Json:
        is_shared = space and bearers[str(each.get("name"))] > 1
        return each | {"name": f"{space}.{each.get('name')}"} if is_shared else each

    def renamed(message: Json) -> Json:
        calls = [named(call.get("namespace"), call) for call in peek(message.get("tool_calls"))]
        return message | {"tool_calls": calls} if calls else message

    tools = [named(space, tool) for space, tool in members]
    return fields | {"tools": tools, "messages": list(map(renamed, fields["messages"]))}


def _members(tools: list[Json]) -> Iterator[tuple[object, Json]]:
    for tool in tools:
        if tool.get("type") == "namespace":
            for member in objects(tool.get("tools"), "a namespace's tools"):
                yield tool.get("name"), member | {"namespace": without(tool, "type", "tools")}
        else:
            yield None, tool


def _chat_messages(items: object, place: str, fields: Json) -> list[Json]:
    """What has no place in a message is added to the record's `fields`."""
    messages, unread = [], {}
    for number, item in enumerate(objects(items, place)):
        message, rest = _message(item, f"{place}[{number}]")
        if message:
            messages.append(message)
        if rest := {key: value for key, value in rest.items() if value}:
            unread[f"{place}[{number}]"] = rest
    if unread:
        fields["unread"] = expect(fields.get("unread", {}), dict, "unread") | unread
    return messages


def _message(item: Json, place: str) -> tuple[Json | None, Json]:
    """An item as a message, and its other fields."""
    match item.get("type") or "message":
        case "message":
            kept: Json = {key: item[key] for key in ("role", "content", "weight") if key in item}
            return kept, without(item, "type", *kept)
        case "function_call":
            call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
            call["namespace"] = item.get("namespace")
            rest = without(item, "type", "call_id", "name", "arguments", "namespace")
            return {"role": "assistant", "tool_calls": [call]}, rest
        case "function_call_output":
            result = {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            return result, without(item, "type", "call_id", "output")
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            parts = objects(item.get(key) or [], f"{place}.{key}")
            text = "\n".join(expect(part.get("text"), str, f"the text in {place}.{key}") for part in parts)
            thought = {"role": "assistant", "reasoning_content": text} if text else None
            return thought, without(item, "type", key)
        case kind if kind not in PROVIDER_ITEMS:
            raise CiprError(f"{place} is of the type {kind}, which is neither text nor a function call")
    return None, item


def _joined(messages: Iterable[Json]) -> list[Json]:
    """The reasoning, text and calls of one response are one turn, in whatever order they stand."""
    turns: list[Json] = []
    for message in messages:
        if turns and is_assistant(turns[-1]) and is_assistant(message) and _continues(turns[-1], message):
            calls = [*turns[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            turns[-1] = (
                turns[-1] | {key: value for key, value in message.items() if value} | {"tool_calls": calls}
            )
        else:
            turns.append(message)
    return turns


def _continues(turn: Json, more: Json) -> bool:
    """Only if nothing would be overwritten."""
    has_lists = all(isinstance(each.get("tool_calls", []), list) for each in (turn, more))
    shared = (turn.keys() & more.keys()) - {"role", "tool_calls"}
    return (
        has_lists
        and all(turn.get(key) == more.get(key) for key in ("weight", "loss"))
        and not any(
            turn[key] and more[key] and (key == "content" or turn[key] != more[key]) for key in shared
        )
    )


# Asking an endpoint in the terms of Chat Completions, where nothing is stored or strict unless it says so


def from_chat_request(request: Json) -> Json:
    """For messages of text. Earlier reasoning is left out, since the API takes only its own items."""
    fields = dict(request)
    written = from_chat_messages(fields.pop("messages"))
    limits = fields.pop("max_completion_tokens", None), fields.pop("max_tokens", None)
    effort, shape = fields.pop("reasoning_effort", None), fields.pop("response_format", None)
    tools = from_chat_tools(fields.pop("tools", None) or [])
    translated = filled(
        max_output_tokens=limits[0] or limits[1],
        tools=[{"strict": False} | tool if tool["type"] == "function" else tool for tool in tools] or None,
        tool_choice=from_chat_choice(fields.pop("tool_choice", None)),
        reasoning=effort and {"effort": effort},
        text=shape and {"format": without(shape, "json_schema") | shape.get("json_schema", {})},
        store=False,
    )
    return written | translated | fields


def from_chat_messages(messages: list[Json]) -> Json:
    items: list[Json] = []
    for message in messages:
        text, calls = message.get("content") or "", message.get("tool_calls") or ()
        items += message.get("provider_blocks", ())
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": text}
            )
        elif text or not calls:
            items.append({"type": "message", "role": message["role"], "content": text})
        for call in calls:
            name, arguments = call["function"]["name"], as_text(call["function"]["arguments"])
            items.append(
                {"type": "function_call", "call_id": call.get("id"), "name": name, "arguments": arguments}
            )
    return {"input": items}


def from_chat_tools(tools: list[Json]) -> list[Json]:
    written: list[Json] = []
    for space, group in itertools.groupby(map(_flat, tools), lambda tool: tool.pop("namespace", None)):
        members = list(group)
        if space:
            members = [{"type": "namespace", **expect(space, dict, "a namespace"), "tools": members}]
        written += members
    return written


def _flat(tool: Json) -> Json:
    return {**without(tool, "function"), **tool.get("function", {})}


def from_chat_choice(choice: Any) -> Any:
    match choice:
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return {"type": "allowed_tools"} | allowed | {"tools": list(map(_flat, tools))}
        case {"function": _}:
            return _flat(choice)
    return choice


def to_chat_reply(reply: Json) -> Json:
    items = objects(reply.get("output"), "output")

    def texts(kind: str, key: str) -> list[str]:
        listed = (item.get("content") or item.get("summary") for item in items if item.get("type") == kind)
        return [expect(p[key], str, f"a part's {key}") for parts in listed for p in peek(parts) if p.get(key)]

    calls = list(filter(None, map(call_in, items)))
    said = {
        "content": "".join(texts("message", "text")),
        "refusal": "".join(texts("message", "refusal")),
        "reasoning_content": "\n".join(texts("reasoning", "text")),
        "tool_calls": calls,
        "provider_blocks": [item for item in items if item.get("encrypted_content")],
    }
    match reply:
        case {"status": "incomplete", "incomplete_details": {"reason": str(reason)}}:
            reason = "length" if reason == "max_output_tokens" else reason
        case {"status": str(reason)} if reason != "completed":
            reason = "length" if reason == "incomplete" else reason
        case _:
            reason = "tool_calls" if calls else "stop"
    if usage := reply.get("usage"):
        cached = count(usage, "input_tokens_details", "cached_tokens")
        reasoned = count(usage, "output_tokens_details", "reasoning_tokens")
        usage = chat_usage(count(usage, "input_tokens"), cached, count(usage, "output_tokens"), reasoned)
    return completion(reply, said, reason, usage)


# Answering a client from an endpoint of Chat Completions


def to_chat_request(request: Json) -> Json:
    """Its `tools` stay as they are, for `to_chat_tools`."""
    messages = to_chat_messages(request)
    refuse_state(request, "background", "context_management")
    if request.get("truncation") == "auto":
        raise untranslatable("`truncation: auto`")
    if request.get("top_logprobs") or "logprobs" in str(request.get("include")):
        raise untranslatable("a request for logprobs")
    own = without(request, SYSTEM, HISTORY, "context_management", "top_logprobs", *_HINTS)
    fields = filled(**{key: value for key, value in own.items() if not key.startswith(_HINTS_ON_DELIVERY)})
    text = expect(fields.pop("text", {}), dict, "text")
    shape = expect(text.get("format") or {}, dict, "text.format")
    if shape.get("type") == "json_schema":
        shape = {"type": "json_schema", "json_schema": without(shape, "type")}
    translated = filled(
        messages=messages,
        max_tokens=fields.pop("max_output_tokens", None),
        reasoning_effort=expect(fields.pop("reasoning", {}), dict, "reasoning").get("effort"),
        response_format=shape if shape.get("type", "text") != "text" else None,
        verbosity=text.get("verbosity"),
    )
    return fields | translated | to_chat_choice(request)


def to_chat_messages(request: Json) -> list[Json]:
    refuse_state(request, "previous_response_id", "conversation", "prompt")
    messages = with_system(chat_content(request.get(SYSTEM), _chat_part, SYSTEM), [])
    given = request.get(HISTORY)
    items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(given, HISTORY)
    for number, item in enumerate(items):
        place = f"input[{number}]"
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            raise stateful(f"{place}, an item_reference,")
        message, _ = _message(item, place)
        if item.get("type") == "reasoning":
            sealed = [item["encrypted_content"]] if item.get("encrypted_content") else []
            messages.append((message or {"role": "assistant"}) | {"sealed": sealed})
        elif message is None:
            raise untranslatable(f"{place}: this {item['type']}")
        elif call := call_in(item):
            messages.append({"role": "assistant", "tool_calls": [call]})
        else:
            role = expect(message.get("role"), str, f"{place}.role")
            content = chat_content(message.get("content"), _chat_part, place)
            follows_instructions = request.get(SYSTEM) and len(messages) == 1 and role_of(role) == "system"
            if follows_instructions and isinstance(content, str):  # many templates take one system message
                messages[0]["content"] += f"\n\n{content}"
            else:
                messages.append(without(message, "weight") | {"role": role, "content": content})
    return chat_turns(messages)


def _chat_part(part: Json) -> Json | str | None:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": filled(url=url, detail=part.get("detail"))}
        case {"type": "input_file", "file_data": str(data)}:
            return {"type": "file", "file": filled(file_data=data, filename=part.get("filename"))}
    return None


def to_chat_tools(tools: list[Json]) -> list[Json]:
    """A namespace's tools stand among the others, each with a copy of it."""
    if any(tool.get("type") == "tool_search" for tool in tools):
        raise CiprError("tools: what tool_search loads cannot be given labels: offer every tool at once")
    return [_nested(tool) for _, tool in _members(tools)]


def _nested(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type", "function") == "function" and "function" not in tool:
        return {"type": "function", "function": without(tool, "type")}
    return tool


def to_chat_choice(request: Json) -> Json:
    """`tool_choice` and `parallel_tool_calls`, where they are set."""
    choice: Any = request.get("tool_choice")
    match choice:
        case {"type": "allowed_tools", "tools": list(tools)}:
            allowed = without(choice, "type") | {"tools": list(map(_nested, tools))}
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
    return filled(tool_choice=_nested(choice), parallel_tool_calls=request.get("parallel_tool_calls"))


def new_reply(request: Json) -> Json:
    known = {"id": f"resp_{new_token()}", "object": "response", "created_at": int(time.time())}
    state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "store": False}
    settings = {"model": request.get("model", "")} | {key: request.get(key) for key in _SETTINGS}
    return finished(known | state | settings | _ECHOED, [], request)


def from_chat_ending(choice: Json, usage: object) -> Json:
    reason = choice.get("finish_reason")
    cause = "max_output_tokens" if is_cut_off(reason) else reason if reason == "content_filter" else None
    read, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    cached = count(usage, "prompt_tokens_details", "cached_tokens")
    reasoned = count(usage, "completion_tokens_details", "reasoning_tokens")
    counts = {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": reasoned},
        "total_tokens": read + written,
    }
    return {
        "status": "incomplete" if cause else "completed",
        "incomplete_details": cause and {"reason": cause},
        "usage": counts if usage else None,
    }


def finished(reply: Json, items: list[Json], request: Json) -> Json:
    """It repeats what the client asked, rather than what the model was shown."""
    asked = _ECHOED | {key: request[key] for key in _ECHOED if request.get(key) is not None}
    if reply.get("output_text"):  # some servers add it
        parts = (part for item in items if item.get("type") == "message" for part in _parts(item, "content"))
        asked["output_text"] = "".join(as_text(part.get("text") or "") for part in parts)
    return reply | {key: value for key, value in asked.items() if key in reply} | {OUTPUT: items}


def error(status: int, body: Json) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"type": kind, "param": body.get("param"), "code": body.get("code")} | error_in(body)}


# Items


def edited(request: Json, edit: Edit) -> Json:
    """The instructions and the input, with each item edited."""

    def role(item: Json, place: str) -> str:
        match item.get("type"):
            case "additional_tools" | "tool_search_output" as kind:
                raise CiprError(f"{place}: the tools in {kind} cannot be given labels: offer them in `tools`")
            case "function_call_output":
                return "tool"
            case "message" | None if "content" in item:
                return expect(item.get("role"), str, f"{place}.role")
        return "assistant"

    system = request.get(SYSTEM) and edit("system", expect(request[SYSTEM], str, SYSTEM))
    if (given := request.get(HISTORY)) is None or isinstance(given, str):
        return filled(instructions=system, input=given and edit("user", given))
    items = [edit(role(item, f"input[{n}]"), item) for n, item in enumerate(objects(given, HISTORY))]
    return filled(instructions=system, input=[item for item in items if item is not None])


def reworded(item: Json, reword: TextEdit) -> Json:
    """Encrypted reasoning stays, though not its summary. So does all that the provider's tools handle."""

    def texts(value: Any, kind: TextKind) -> Any:
        match value:
            case str():
                return reword(kind, value)
            case list():
                return [texts(part, kind) for part in value]
            case {"text": str(text)}:
                return value | {"text": reword(kind, text)}
            case {"refusal": str(text)}:
                return value | {"refusal": reword(kind, text)}
        return value

    keys: dict[str, TextKind] = {}
    match item.get("type") or "message":
        case "message":
            keys = {"content": "content"}
        case "function_call_output":
            keys = {"output": "content", "name": "name"}
        case "reasoning" if not item.get("signature"):
            keys = {} if item.get("encrypted_content") else {"content": "reasoning"}
            keys["summary"] = "summary"
    return item | {key: texts(item[key], kind) for key, kind in keys.items() if key in item}


def call_in(item: Json) -> Json | None:
    if item.get("type") != "function_call":
        return None
    return chat_call(item.get("call_id"), item.get("name"), as_text(item.get("arguments", "")))


def call_item(call: Json, given: Json | None = None) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    status = "completed" if given or is_object(arguments) else "incomplete"
    item = given or {"type": "function_call", "id": f"fc_{new_token()}", "status": status}
    return item | {"call_id": call["id"], "name": name, "arguments": arguments}


def text_item(kind: str, text: str, token: str) -> Json:
    if kind == "reasoning":
        thought = {"type": "reasoning_text", "text": text}
        return {"type": "reasoning", "id": f"rs_{token}", "summary": [], "content": [thought]}
    said: Json = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    part = {"type": "refusal", "refusal": text} if kind == "refusal" else said
    return {
        "type": "message",
        "id": f"msg_{token}",
        "role": "assistant",
        "status": "completed",
        "content": [part],
    }


def sealed_item(data: str) -> Json:
    return {"type": "reasoning", "id": f"rs_{new_token()}", "summary": [], "encrypted_content": data}


# Streams


def read_event(event: Json, incoming: Incoming) -> Json | None:
    """Returns the event if it is neither about an item nor about the end."""
    kind = str(event.get("type"))
    if kind in _ENDINGS:
        incoming.reply = expect(event.get("response"), dict, "response")
        incoming.last, incoming.is_over = event, True
        final = objects(incoming.reply.get(OUTPUT) or [], OUTPUT)
        kinds = [[item.get("type") for item in items] for items in (incoming.items, final)]
        if kinds[0] == kinds[1][: len(kinds[0])]:  # some servers leave items out here
            incoming.items = final
    elif isinstance(event.get("response"), dict):
        return event | {"response": finished(event["response"], [], incoming.request)}
    elif kind.startswith("response.output_item."):
        item = expect(event.get("item"), dict, "item")
        names = _names(_id(item), event.get("output_index"))
        known = (incoming.places[name] for name in names if name in incoming.places)
        place = next(known, len(incoming.items)) if kind.endswith(".done") else len(incoming.items)
        incoming.items[place : place + 1] = [item]
        incoming.places |= dict.fromkeys(names, place)
        incoming.done |= {place} if kind.endswith(".done") else set()
    elif names := _names(event.get("item_id"), event.get("output_index")):
        if not (places := [incoming.places[name] for name in names if name in incoming.places]):
            raise CiprError("an event is about an item that has not begun")
        _extend(incoming, places[0], event)
    else:
        return event
    return None


def _id(item: Json) -> object:
    return item.get("id") or item.get("call_id")  # llama.cpp's calls have only the second


def _names(item_id: object, index: object) -> list[str]:
    """Some servers give only one of the two."""
    return [f"{key} {value}" for key, value in filled(index=index, id=item_id).items()]


def _extend(incoming: Incoming, place: int, event: Json) -> None:
    item = incoming.items[place] = dict(incoming.items[place])
    stem, _, step = str(event.get("type")).rpartition(".")
    if stem == "response.function_call_arguments":
        if step == "delta":
            item["arguments"] = as_text(item.get("arguments") or "") + expect(
                event.get("delta"), str, "delta"
            )
    elif stem in _PARTS or stem.endswith("_part"):
        key = "summary" if "summary" in stem else "content"
        parts = item[key] = objects(item.get(key) or [], key)
        index = min(count(event, f"{key}_index"), len(parts))
        if stem.endswith("_part"):
            parts[index : index + 1] = [expect(event.get("part"), dict, "part")]
        elif step == "delta":
            _, kind, field = _PARTS[stem]
            part = parts[index] if 0 <= index < len(parts) else {"type": kind}
            text = as_text(part.get(field) or "") + expect(event.get("delta"), str, "delta")
            parts[index : index + 1] = [part | {field: text}]
    else:
        incoming.passing.setdefault(place, []).append(event)


def opening_events(reply: Json) -> list[Json]:
    return [{"type": kind, "response": reply} for kind in ("response.created", "response.in_progress")]


def growth_events(index: int, item: Json, before: Json | None) -> Iterator[Json]:
    if before is None:
        empty: Json = {key: [] for key in _LISTS if _parts(item, key)}
        empty |= {"arguments": ""} if call_in(item) else {}
        empty |= {"status": "in_progress"} if empty and item.get("status") else {}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
    for key in _LISTS:
        if not (parts := _parts(item, key)):
            continue
        old = _parts(before or {}, key)
        for number in range(max(0, len(old) - 1), len(parts)):
            part, place = parts[number], _place(index, item, key, number)
            stem, field = _STEMS.get(str(part.get("type")), ("", "text"))
            if number >= len(old):
                emptied: Json = {field: ""} | {
                    name: [] for name in ("annotations", "logprobs") if name in part
                }
                yield {"type": f"{_LISTS[key]}.added", "part": part | emptied if stem else part} | place
            sent = old[number].get(field, "") if number < len(old) else ""
            if stem and (new := grown(expect(part.get(field, ""), str, f"a part's {field}"), sent)):
                yield {"type": f"{stem}.delta", "delta": new} | place | _logprobs(part, [])
            if number < len(parts) - 1:
                yield from _part_closing(key, part, place)


def closing_events(index: int, item: Json) -> Iterator[Json]:
    for key in _LISTS:
        if parts := _parts(item, key):
            yield from _part_closing(key, parts[-1], _place(index, item, key, len(parts) - 1))
    if call_in(item):
        stem, place = "response.function_call_arguments", {"item_id": _id(item), "output_index": index}
        yield {"type": f"{stem}.delta", "delta": item["arguments"]} | place
        yield {"type": f"{stem}.done", "name": item["name"], "arguments": item["arguments"]} | place
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _parts(item: Json, key: str) -> list[Json]:
    return peek(item[key]) if key in item and item.get("type") in ("message", "reasoning") else []


def _place(index: int, item: Json, key: str, number: int) -> Json:
    return {"item_id": _id(item), "output_index": index, f"{key}_index": number}


def _logprobs(part: Json, listed: object) -> Json:
    return {"logprobs": listed or []} if part.get("type") == "output_text" else {}


def _part_closing(key: str, part: Json, place: Json) -> Iterator[Json]:
    stem, field = _STEMS.get(str(part.get("type")), ("", ""))
    if stem:
        text = {field: part.get(field, "")}
        yield {"type": f"{stem}.done"} | text | place | _logprobs(part, part.get("logprobs"))
    yield {"type": f"{_LISTS[key]}.done", "part": part} | place


def ending_events(reply: Json, last: Json) -> list[Json]:
    return [{"type": f"response.{reply.get('status')}"} | last | {"response": reply}]


def error_event(body: Json) -> Json:
    """The reference has the error's fields in the event, but the official client looks for `error`."""
    return {"type": "error"} | {key: body["error"][key] for key in ("code", "message", "param")} | body


def numbered(event: Json, number: int) -> Json:
    return event | {"sequence_number": number}
