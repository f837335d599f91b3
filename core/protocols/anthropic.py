"""Anthropic's Messages API, in which calls and results are blocks of a message's content.

It is translated to Chat Completions and back. In a log, signed reasoning and the provider's own blocks stay
with their message, as `provider_blocks`.
"""

import re
from collections.abc import Iterator
from typing import Any

from ..errors import CiprError
from ..jsontext import Json, as_text, expect, loads, objects, peek, spaced, without
from .chat_completions import is_assistant, is_cut_off, is_object, role_of, with_system
from .items import (
    Edit,
    Incoming,
    TextEdit,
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

ROUTE, SYSTEM, HISTORY, OUTPUT = "/messages", "system", "messages", "content"
CALL_ID, INDEX = "tool_use_id", "index"
BLOCKS = frozenset({"tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use"})

_MAX_TOKENS = 4096  # a request must have a limit
_VALID_ID = re.compile(r"[\w-]+", re.ASCII)
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_ENDINGS = {
    "end_turn": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "refusal": "content_filter",
    "stop_sequence": "stop",
}
_HINTS = ("cache_control", "context_management", "metadata", "service_tier")  # left out of a translation
_EFFORTS = ((2048, "low"), (8192, "medium"))  # below so many tokens of thinking
_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_EMPTY: dict[object, Json] = {
    "text": {"text": ""},
    "thinking": {"thinking": "", "signature": ""},
    "tool_use": {"input": {}},
}


def headers(key: str) -> dict[str, str]:
    """Servers that imitate the API may look for the key only where OpenAI has it."""
    keys = {"x-api-key": key, "authorization": f"Bearer {key}"} if key else {}
    return {"anthropic-version": "2023-06-01"} | keys


def chat_request(request: Json) -> Json:
    messages = with_system(request.get("system"), chat_messages(request.get("messages")))
    return without(request, "system") | {"messages": messages}


def chat_messages(listed: object) -> list[Json]:
    return [
        new for n, old in enumerate(objects(listed, "messages")) for new in _messages(old, f"messages[{n}]")
    ]


def _messages(message: Json, place: str) -> Iterator[Json]:
    if not isinstance(message.get("content"), list):
        yield message
        return
    parts: list[Json] = []
    calls, thoughts, unread = [], [], []
    for block in objects(message["content"], f"{place}.content"):
        kind, rest = str(block.get("type")), without(block, "type")
        if kind == "tool_use":
            calls.append(without(rest, "input") | {"arguments": rest.get("input")})
        elif kind == "tool_result":
            yield without(rest, "tool_use_id") | {"role": "tool", "tool_call_id": rest.get("tool_use_id")}
        elif kind == "thinking":
            thoughts.append(expect(rest.get("thinking"), str, f"the thinking in {place}"))
            if rest.get("signature"):
                unread.append(without(block, "thinking"))
        elif kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
            unread.append(block)  # the provider's own
        else:
            parts.append(block)
    if parts or calls or thoughts or unread or is_assistant(message):
        found = {"tool_calls": calls, "reasoning_content": "\n".join(thoughts), "provider_blocks": unread}
        yield message | {"content": parts} | {key: value for key, value in found.items() if value}


# Asking an endpoint in the terms of Chat Completions


def from_chat_request(request: Json) -> Json:
    """For messages of text. Earlier reasoning is left out, since the API takes it only with a signature."""
    fields = dict(request)
    written = from_chat_messages(fields.pop("messages"))
    limits = fields.pop("max_completion_tokens", None), fields.pop("max_tokens", None), _MAX_TOKENS
    stop, tools = fields.pop("stop", None), fields.pop("tools", None)
    choice = from_chat_choice(fields.pop("tool_choice", None))
    if fields.pop("parallel_tool_calls", None) is False and choice != {"type": "none"}:
        choice = (choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
    schema = (fields.pop("response_format", None) or {}).get("json_schema")
    output = filled(
        effort=fields.pop("reasoning_effort", None),
        format=schema and {"type": "json_schema", "schema": schema["schema"]},
    )
    translated = filled(
        max_tokens=next(filter(None, limits)),
        stop_sequences=[stop] if isinstance(stop, str) else stop,
        tools=tools and from_chat_tools(tools),
        tool_choice=choice,
        output_config=output or None,
    )
    return written | translated | fields


def from_chat_messages(messages: list[Json]) -> Json:
    """The API wants the roles to alternate, and each call to have an id of its own."""
    system = [message["content"] for message in messages if role_of(message["role"]) == "system"]
    turns: list[Json] = []
    ids: dict[str, list[str]] = {}  # of the latest turn's calls, by those that they were given
    taken: set[str] = set()
    for message in messages:
        role, text = role_of(message["role"]), message.get("content") or ""
        blocks: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
        if role == "tool":
            waiting = ids.get(given := message.get("tool_call_id") or "")
            answered = waiting.pop(0) if waiting else given
            blocks = [{"type": "tool_result", "tool_use_id": answered, "content": text}]
        elif role == "assistant":
            blocks, ids = [*message.get("provider_blocks", ()), *blocks], {}
            for call in message.get("tool_calls") or ():
                own = given = call.get("id") or ""
                if own in taken or not _VALID_ID.fullmatch(own):
                    own = f"toolu_{len(taken):05d}"
                taken.add(own)
                ids.setdefault(given, []).append(own)
                arguments = expect(call["function"]["arguments"] or {}, dict, "a call's arguments")
                blocks.append(
                    {"type": "tool_use", "id": own, "name": call["function"]["name"], "input": arguments}
                )
        if blocks and role != "system":
            speaker = "assistant" if role == "assistant" else "user"
            if not turns or turns[-1]["role"] != speaker:
                turns.append({"role": speaker, "content": []})
            turns[-1]["content"] += blocks
    return filled(system="\n\n".join(filter(None, system)) or None, messages=turns)


def from_chat_tools(tools: list[Json]) -> list[Json]:
    def written(function: Json) -> Json:
        schema = function.pop("parameters", {})
        return function | {"input_schema": schema if "type" in schema else {"type": "object"} | schema}

    return [written(dict(tool["function"])) if "function" in tool else tool for tool in tools]


def from_chat_choice(choice: Any) -> Any:
    match choice:
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name}
        case str() if choice in _CHOICES:
            return {"type": _CHOICES[choice]}
    return choice


def to_chat_reply(reply: Json) -> Json:
    blocks = objects(reply.get("content"), "content")

    def texts(kind: str) -> list[str]:
        return [expect(b.get(kind), str, f"a block's {kind}") for b in blocks if b.get("type") == kind]

    said = {
        "content": "".join(texts("text")),
        "reasoning_content": "\n".join(texts("thinking")),
        "tool_calls": list(filter(None, map(call_in, blocks))),
        "provider_blocks": [b for b in blocks if b.get("signature") or b.get("type") == "redacted_thinking"],
    }
    if usage := reply.get("usage"):
        cached = count(usage, "cache_read_input_tokens")
        read = count(usage, "input_tokens") + count(usage, "cache_creation_input_tokens") + cached
        reasoned = count(usage, "output_tokens_details", "thinking_tokens")
        usage = chat_usage(read, cached, count(usage, "output_tokens"), reasoned)
    reason = reply.get("stop_reason")
    return completion(reply, said, _ENDINGS.get(str(reason), reason), usage)


# Answering a client from an endpoint of Chat Completions


def to_chat_request(request: Json) -> Json:
    """Its `tools` stay as they are, for `to_chat_tools`."""
    refuse_state(request, "compaction")
    if expect(request.get("resumption") or {}, dict, "resumption").get("type") == "enabled":
        raise stateful("`resumption`")
    fields = filled(**without(request, SYSTEM, HISTORY, "tool_choice", "resumption", *_HINTS))
    messages = to_chat_messages(request)
    if messages and is_assistant(messages[-1]) and "max_tokens" in request:  # a mere count has none
        raise untranslatable("a last message of the assistant's, for the model to continue,")
    output = expect(fields.pop("output_config", {}), dict, "output_config")
    shape = expect(fields.pop("output_format", None) or output.get("format") or {}, dict, "the format")
    schema = {"name": "output", "schema": shape.get("schema"), "strict": True}
    effort = output.get("effort")
    match fields.pop("thinking", None):
        case {"type": "disabled"}:
            effort = "none"
        case {"budget_tokens": int(budget)} if not effort:
            effort = next((name for limit, name in _EFFORTS if budget < limit), "high")
    translated = filled(
        messages=messages,
        stop=fields.pop("stop_sequences", None) or None,
        reasoning_effort=effort,
        response_format={"type": "json_schema", "json_schema": schema} if shape else None,
    )
    return fields | translated | to_chat_choice(request)


def to_chat_messages(request: Json) -> list[Json]:
    refuse_state(request, "container", "mcp_servers", "thread")
    messages = with_system(chat_content(request.get(SYSTEM), _chat_part, SYSTEM), [])
    for number, given in enumerate(objects(request.get(HISTORY), HISTORY)):
        place, blocks = f"messages[{number}]", peek(given.get("content"))
        for message in _messages(given, place):
            role = expect(message.get("role"), str, f"{place}.role")
            said = {"role": role, "content": chat_content(message.get("content"), _chat_part, place)}
            if role == "tool":
                said["tool_call_id"] = message.get("tool_call_id")
                if message.get("is_error"):
                    said["content"] = _as_error(said["content"])
            elif role == "assistant":
                said["reasoning_content"] = message.get("reasoning_content")
                said["tool_calls"] = [
                    _chat_call(block) for block in blocks if block.get("type") == "tool_use"
                ]
                said["sealed"] = [b.get("data") for b in blocks if b.get("type") == "redacted_thinking"]
                said["reasoning_details"] = [
                    {"type": "reasoning.text", "text": block.get("thinking"), "signature": block["signature"]}
                    for block in blocks
                    if block.get("signature")
                ]
            for block in peek(message.get("provider_blocks")):
                if not str(block.get("type")).endswith("thinking"):
                    raise untranslatable(f"{place}: this {block.get('type')}")
            if role != "assistant" and (message.get("tool_calls") or message.get("reasoning_content")):
                raise CiprError(f"{place}: only the assistant calls tools and thinks")
            messages.append(said)
    return chat_turns(messages)


def _as_error(content: Any) -> Any:
    """Chat Completions has only words to say that a call failed."""
    if isinstance(content, list):
        return [{"type": "text", "text": "Error:"}, *content]
    return content if content.lower().startswith("error") else f"Error: {content}"


def _chat_part(block: Json) -> Json | str | None:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image" | "document", "source": {"type": "base64", "media_type": kind, "data": data}}:
            url = f"data:{kind};base64,{data}"
            if block["type"] == "image":
                return {"type": "image_url", "image_url": {"url": url}}
            return {"type": "file", "file": {"filename": block.get("title") or "document", "file_data": url}}
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return "\n".join(map(str, filter(None, (block.get("title"), block.get("context"), text))))
    return None


def to_chat_tools(tools: list[Json]) -> list[Json]:
    return [
        {"type": "function", "function": without(tool, "type")}
        if tool.get("type") in (None, "custom")
        else tool
        for tool in tools
    ]


def to_chat_choice(request: Json) -> Json:
    """`tool_choice` and `parallel_tool_calls`, where they are set."""
    choice: object
    match given := request.get("tool_choice"):
        case None:
            return {}
        case {"type": "tool", "name": str(name)}:
            choice = {"type": "function", "function": {"name": name}}
        case {"type": "auto" | "any" | "none" as kind}:
            choice = "required" if kind == "any" else kind
        case _:
            raise CiprError("tool_choice should have the type auto, any, none, or tool with a name")
    is_single = given.get("disable_parallel_tool_use")
    return filled(tool_choice=choice, parallel_tool_calls=False if is_single else None)


def new_reply(request: Json) -> Json:
    known = {"id": f"msg_{new_token()}", "type": "message", "role": "assistant", "content": []}
    ending = {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}
    return known | {"model": request.get("model", "")} | ending


def from_chat_ending(choice: Json, usage: object) -> Json:
    reason, stop = choice.get("finish_reason"), choice.get("stop_reason")  # vLLM names the sequence
    stop = stop if reason == "stop" and isinstance(stop, str) else None
    ending = "refusal" if reason == "content_filter" else "stop_sequence" if stop else "end_turn"
    cached = count(usage, "prompt_tokens_details", "cached_tokens")
    counts = {
        "input_tokens": max(0, count(usage, "prompt_tokens") - cached),
        "cache_read_input_tokens": cached,
        "output_tokens": count(usage, "completion_tokens"),
    }
    ending = "max_tokens" if is_cut_off(reason) else ending
    return {"stop_reason": ending, "stop_sequence": stop, "usage": counts}


def finished(reply: Json, items: list[Json], request: Json) -> Json:
    has_called = reply.get("stop_reason") == "end_turn" and any(map(call_in, items))
    return reply | {OUTPUT: items} | ({"stop_reason": "tool_use"} if has_called else {})


def error(status: int, body: Json) -> Json:
    if body.get("type") == "error" and isinstance(body.get("error"), dict):
        return body
    kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error_in(body)["message"]}}


# Blocks


def edited(request: Json, edit: Edit) -> Json:
    """The system prompt and the messages, with each block edited. A tool's name counts as a reference."""

    def clearing(rule: Json) -> Json:
        def name(given: object) -> Any:
            return edit("assistant", {"type": "tool_reference", "tool_name": given})["tool_name"]

        lists = (key for key in ("clear_tool_inputs", "exclude_tools") if isinstance(rule.get(key), list))
        return rule | {key: list(map(name, rule[key])) for key in lists}

    def content(role: str, given: object, place: str) -> Any:
        if isinstance(given, str):
            return edit(role, given)
        blocks = objects(given, place)
        if any(tool.get("type") == "tool_definition" for tool in peek([b.get("tool") for b in blocks])):
            raise CiprError(f"{place}: a tool_definition cannot be given a label: offer it in `tools`")
        new = [edit("tool" if block.get("type") == "tool_result" else role, block) for block in blocks]
        return None if new and not any(new) else list(filter(None, new))

    system = request.get(SYSTEM) and content("system", request[SYSTEM], SYSTEM)
    messages = []
    for number, message in enumerate(objects(request.get(HISTORY), HISTORY)):
        role = expect(message.get("role"), str, f"messages[{number}].role")
        if (new := content(role, message.get("content"), f"messages[{number}].content")) is not None:
            messages.append(message | {"content": new})
    management = request.get("context_management")
    if isinstance(management, dict) and isinstance(rules := management.get("edits"), list):
        management = management | {"edits": list(map(clearing, objects(rules, "context_management.edits")))}
    return filled(system=system, messages=messages, context_management=management)


def reworded(item: Json, reword: TextEdit) -> Json:
    """Signed reasoning stays, and so do documents and all that the provider's tools read and write."""
    match item:
        case {"type": "text", "text": str(text)}:
            return item | {"text": reword("content", text)}
        case {"type": "thinking", "thinking": str(text)} if not item.get("signature"):
            return item | {"thinking": reword("reasoning", text)}
        case {"type": "tool_reference", "tool_name": str(name)}:
            return item | {"tool_name": reword("name", name)}
        case {
            "type": "tool_addition" | "tool_removal",
            "tool": {"type": "tool_reference", "name": str(name)},
        }:
            return item | {"tool": item["tool"] | {"name": reword("name", name)}}
        case {"type": "tool_result", "content": str(text)}:
            return item | {"content": reword("content", text)}
        case {"type": "tool_result", "content": list(blocks)}:
            return item | {"content": [reworded(block, reword) for block in blocks]}
        case {"type": "tool_search_tool_result", "content": {"tool_references": list(found)} as result}:
            return item | {"content": result | {"tool_references": [reworded(r, reword) for r in found]}}
    return item


def call_in(item: Json) -> Json | None:
    return _chat_call(item) if item.get("type") == "tool_use" and not item.get("toolset_name") else None


def _chat_call(block: Json) -> Json:
    return chat_call(block.get("id"), block.get("name"), as_text(block.get("input", {})))


def call_item(call: Json, given: Json | None = None) -> Json:
    """A new block cannot hold arguments that are no object, so that call becomes text."""
    name, text = call["function"]["name"], call["function"]["arguments"]
    arguments = loads(text) if is_object(text) else text
    if isinstance(arguments, str) and not given:
        return text_item("content", f'{{"name": {spaced(name)}, "arguments": {text}', "")
    return (given or {"type": "tool_use"}) | {"id": call["id"], "name": name, "input": arguments}


def text_item(kind: str, text: str, token: str) -> Json:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def sealed_item(data: str) -> Json:
    return {"type": "redacted_thinking", "data": data}


# Streams


def read_event(event: Json, incoming: Incoming) -> Json | None:
    """Returns the event if it is neither about a block nor about the end."""
    match event:
        case {"type": "message_start", "message": dict(message)}:
            incoming.reply, incoming.items = message, objects(message.get(OUTPUT) or [], OUTPUT)
            incoming.done = set(range(len(incoming.items)))
            return event | {"message": message | {OUTPUT: []}}
        case {"type": "content_block_start", "content_block": dict(block)}:
            incoming.places[str(event.get("index"))] = len(incoming.items)
            incoming.items.append(block)
        case {"type": "content_block_delta" | "content_block_stop"}:
            if (place := incoming.places.get(str(event.get("index")))) is None:
                raise CiprError("an event is about a block that has not begun")
            _extend(incoming, place, event)
        case {"type": "message_delta", "delta": dict(delta)}:
            incoming.reply, incoming.last = incoming.reply | delta, event
        case {"type": "message_stop"}:
            incoming.is_over = True
        case _:
            return event
    return None


def _extend(incoming: Incoming, place: int, event: Json) -> None:
    block = incoming.items[place] = dict(incoming.items[place])
    match event.get("delta"):
        case None:
            incoming.done.add(place)
        case {"type": "text_delta" | "thinking_delta" | "signature_delta" as kind} as delta:
            key = kind.removesuffix("_delta")
            block[key] = expect(block.get(key) or "", str, key) + expect(delta.get(key), str, key)
        case {"partial_json": str(piece)} if block.get("type") == "tool_use":
            so_far = block["input"] if isinstance(block.get("input"), str) else ""
            block["input"] = so_far + piece or block.get("input", {})
        case _:
            incoming.passing.setdefault(place, []).append(event)


def opening_events(reply: Json) -> list[Json]:
    return [{"type": "message_start", "message": reply}]


def growth_events(index: int, item: Json, before: Json | None) -> Iterator[Json]:
    kind = str(item.get("type"))
    if before is None:
        yield {"type": "content_block_start", "index": index, "content_block": item | _EMPTY.get(kind, {})}
    if kind in ("text", "thinking"):
        text = expect(item.get(kind, ""), str, f"a block's {kind}")
        if new := grown(text, before.get(kind, "") if before else ""):
            yield _delta(index, f"{kind}_delta", {kind: new})


def closing_events(index: int, item: Json) -> Iterator[Json]:
    if item.get("type") == "tool_use":
        yield _delta(index, "input_json_delta", {"partial_json": as_text(item.get("input", {}))})
    elif item.get("type") == "thinking" and item.get("signature"):
        yield _delta(index, "signature_delta", {"signature": item["signature"]})
    yield {"type": "content_block_stop", "index": index}


def _delta(index: int, kind: str, fields: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind} | fields}


def ending_events(reply: Json, last: Json) -> list[Json]:
    delta = {key: reply.get(key) for key in (*last.get("delta", ()), "stop_reason", "stop_sequence")}
    ending = {"type": "message_delta", "usage": reply.get("usage")} | last | {"delta": delta}
    return [ending | filled(cipr_repair=reply.get("cipr_repair")), {"type": "message_stop"}]


def error_event(body: Json) -> Json:
    return body


def numbered(event: Json, number: int) -> Json:
    return event
