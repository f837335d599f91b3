"""Ordinary messages under keys and words of a data set's own."""

import json

import pytest
import yaml

from cipr.core import CiprError
from cipr.pipeline import build
from cipr.pipeline.readers.layout import Ambiguous, find_columns
from cipr.pipeline.starter import write_starter
from dialects import RECORDS, SYSTEM, TOOLS, WRAPPED
from helpers import build_records, user, write_jsonl
from readings import PLAIN, assert_is_the_conversation, mutated, read, rounds, samples

MESSAGES = RECORDS["openai"]["messages"]


def spoken(role_key="role", text_key="content", **words):
    keys = {"role": role_key, "content": text_key}
    turns = [message | {"role": words.get(message["role"], message["role"])} for message in MESSAGES]
    return [{keys.get(key, key): value for key, value in turn.items()} for turn in turns]


LAYOUTS = {
    "renamed": {"trajectory": MESSAGES, "apis": TOOLS, "tags": ["user"]},
    "texts": {"chat": json.dumps(MESSAGES), "toolset": [json.dumps(tool) for tool in WRAPPED]},
    "nested": {"row": RECORDS["anthropic"], "row_idx": 0},
    "nested-text": {"payload": json.dumps(RECORDS["sharegpt"])},
    "nested-gemini": {"example": RECORDS["gemini"]},
    "nested-tools": {"messages": MESSAGES, "info": {"tools": json.dumps(TOOLS), "system": "Linux"}},
    "copies": {"a": MESSAGES, "b": json.dumps(MESSAGES), "tools": TOOLS},
    "keys": {"messages": spoken("speaker", "utterance"), "tools": TOOLS},
    "words": {"log": spoken("who", "said", user="Customer", assistant="Ava", tool="backend"), "tools": TOOLS},
    "judged": {"dialog": MESSAGES, "judge": {"role": "assistant", "content": "Good."}, "tools": TOOLS},
    "names": {"messages": MESSAGES, "tools": [tool["name"] for tool in TOOLS], "tool_specs": TOOLS},
    "map": {"messages": MESSAGES, "apis": {tool["name"]: tool for tool in TOOLS}, "target": TOOLS[0]},
    "run": {"messages": MESSAGES, "function_description": "\n\n".join(map(json.dumps, TOOLS))},
    "run-in-list": {"messages": MESSAGES, "template": {"xml_tools": ["\n".join(map(str, WRAPPED))]}},
    "run-of-ours": {"messages": MESSAGES, "available_tools": "\n".join(map(json.dumps, TOOLS))},
    "input": {"input": MESSAGES[:-1], "output": MESSAGES[-1], "tools": TOOLS},
    "data": {"data": MESSAGES, "tools": TOOLS},
    "types": {"turns": spoken("type"), "tools": TOOLS},
    "swe-agent": {
        "trajectory": [
            {"role": "system", "text": None, "system_prompt": SYSTEM},
            *spoken(text_key="text", assistant="ai")[1:],
        ],
        "tools": TOOLS,
    },
    "apart": {"turns": MESSAGES[1:-1], "system_prompt": SYSTEM, "final": MESSAGES[-1], "tools": TOOLS},
}


def test_wrapped_messages_are_read_by_their_path_alone(tmp_path):
    for name, record in LAYOUTS.items():
        write_jsonl(tmp_path / f"in/{name}.jsonl", [record])
    dataset = build({"sources": [str(tmp_path / "in")], "max_rejects": 0} | PLAIN, tmp_path / "out")
    found = samples(dataset)
    assert len(found) == len(LAYOUTS)
    for sample in found:
        assert_is_the_conversation(sample)
    assert sum("Wake me" in str(sample.meta) for sample in found) == 1  # the copy


@pytest.mark.parametrize(
    "fields",
    [
        {"id": "1", "observations": [{"type": "TOOL", "startTime": "0"}]},
        {"timestamp": "0", "bookmarked": True},
        {"type": "GENERATION"},
        {"span_id": "1", "attributes": {"a": 1}},
        {"run_type": "llm", "trace_id": "1"},
        {"toolConfig": "auto"},
    ],
    ids=str,
)
def test_a_conversation_may_keep_the_fields_of_its_trace(fields):
    for name in ("openai", "sharegpt"):
        assert_is_the_conversation(read(RECORDS[name] | fields))


def test_what_only_resembles_a_wrapper_is_read_as_it_is():
    record = {"messages": [m | {"type": m["role"], "data": {"a": 1}} for m in MESSAGES[1:]], "tools": TOOLS}
    assert find_columns([record | {"system_prompt": 3}], {}, False) == {}
    system, *turns = read(record | {"system": '{"text": "x"}'}).messages
    assert (system.content, tuple(turns)) == ('{"text": "x"}', read(RECORDS["openai"]).messages[1:])


def test_ordinary_records_need_no_columns():
    assert [name for name, record in RECORDS.items() if find_columns([record], {}, False)] == []


@pytest.mark.parametrize(
    ("record", "doubt", "columns"),
    [
        (
            {"chosen": MESSAGES, "rejected": [user("No.")], "tools": TOOLS},
            "the conversation could be `chosen` or `rejected`",
            {"messages": "chosen"},
        ),
        (
            {"messages": MESSAGES, "offered": TOOLS, "used": TOOLS[:1]},
            "the tools could be `offered` or `used`",
            {"tools": "offered"},
        ),
        (
            {"turns": [{"speaker": "A", "text": "Hi."}, {"speaker": "B", "text": "Hello."}]},
            "the roles 'A', 'B' are not known",
            {
                "messages": "turns",
                "role": "speaker",
                "content": "text",
                "role.user": "A",
                "role.assistant": "B",
            },
        ),
    ],
    ids=["conversation", "tools", "roles"],
)
def test_a_doubt_names_the_candidates_and_init_writes_columns_that_work(tmp_path, record, doubt, columns):
    with pytest.raises(CiprError, match=f"in.jsonl: {doubt}. Choose with `columns`"):
        build_records(tmp_path, [record])
    write_starter(str(tmp_path / "in.jsonl"), manifest := tmp_path / "manifest.yaml")
    assert yaml.safe_load(manifest.read_text())["sources"][0]["columns"] == columns
    assert doubt in manifest.read_text() and build(manifest).info.counts.samples == 1


def test_only_a_doubt_escapes():
    doubts = 0
    for rng in rounds(400):
        record = rng.choice(list(LAYOUTS.values()))
        try:
            find_columns(
                [each for each in (record, mutated(record, rng)) if isinstance(each, dict)], {}, False
            )
        except Ambiguous:
            doubts += 1
    assert doubts
