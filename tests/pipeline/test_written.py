"""Tools, calls and results that records write as text."""

import json

import pytest

from cipr.core import CiprError
from dialects import CALLS, REPLY, REQUEST, RESULTS, SYSTEM, TOOLS, WRAPPED, said
from helpers import assistant, build_records, call, text, tool, user
from readings import PLAIN, assert_is_the_conversation, damaged, read, rounds, samples


def keywords(made):
    return f"{made['name']}({', '.join(f'{key}={value!r}' for key, value in made['arguments'].items())})"


def function_tags(made):
    given = "".join(f"<parameter={key}>{value}</parameter>\n" for key, value in made["arguments"].items())
    return f"<function={made['name']}>\n{given}</function>"


def numbered_block(number, declared):
    schema = declared["parameters"]
    lines = [
        f"  ({n}) {key} ({own['type']}, {'required' if key in schema.get('required', ()) else 'optional'}): "
        + own["description"]
        for n, (key, own) in enumerate(schema["properties"].items(), 1)
    ]
    head = f"---- BEGIN FUNCTION #{number}: {declared['name']} ----\nDescription: {declared['description']}"
    return "\n".join([head, "", "Parameters:", *lines, f"---- END FUNCTION #{number} ----"])


NAMED = [{"name": made["name"], "results": result} for made, result in zip(CALLS, RESULTS, strict=True)]
LISTINGS = [
    f"{SYSTEM}\n<AVAILABLE_TOOLS>{json.dumps(TOOLS)}</AVAILABLE_TOOLS>\nUse <TOOLCALL>[...]</TOOLCALL>.",
    f"Here is a list of functions in JSON:\n{json.dumps(TOOLS)}. \nPut it as [f(a=1), g(b=2)]\n{SYSTEM}",
    f"{SYSTEM} Signatures are in <functions></functions> tags. <functions>{json.dumps(WRAPPED)}</functions>",
    f"{SYSTEM}\nTools:\n```json\n" + "\n\n".join(json.dumps(each, indent=2) for each in WRAPPED) + "\n```",
    f"[AVAILABLE_TOOLS] {TOOLS!r}[/AVAILABLE_TOOLS]{SYSTEM}",
    f"{SYSTEM}\nYou have access to these functions:\n\n{numbered_block(1, TOOLS[0])}\n\n"
    f"{numbered_block(2, TOOLS[1])}\n\nTo call one, use this format:\n\n"
    "<function=example>\n<parameter=first>\nIt may span. Several\nlines.\n</parameter>\n</function>",
]
TURNS = [
    f"<TOOLCALL>{json.dumps(CALLS)}</TOOLCALL>",
    f"[{', '.join(map(keywords, CALLS))}]",
    "<function_calls>" + "\n".join(map(keywords, CALLS)) + "</function_calls>",
    f"<tool_call>[{', '.join(map(keywords, CALLS))}]</tool_call>",
    "\n".join(map(function_tags, CALLS)),
    "\n".join(f"<tool_call>\n{function_tags(made)}\n</tool_call>" for made in CALLS),
]
TOLD = [
    [said("tool", json.dumps(NAMED))],
    [user(f"<TOOL_RESPONSE>{json.dumps(RESULTS)}</TOOL_RESPONSE>")],
    [said("environment", "\n".join(map(json.dumps, RESULTS)))],
    [user(f"EXECUTION RESULT of [it]:\n{result}") for result in RESULTS],
    [said("tool", result) | {"tool_call_id": f"lost{n}"} for n, result in enumerate(RESULTS)],
]


def written(listing=LISTINGS[0], turn=TURNS[0], told=TOLD[0]):
    messages = [said("system", listing), user(REQUEST), said("assistant", turn), *told]
    return {"messages": [*messages, said("assistant", REPLY)]}


def replying(content, tools=WRAPPED):
    return read({"messages": [user("Well?"), said("assistant", content)], "tools": tools})


@pytest.mark.parametrize("listing", LISTINGS, ids=range(len(LISTINGS)))
def test_any_listing_goes_with_any_calls_and_any_results(listing):
    for turn in TURNS:
        for told in TOLD:
            sample = read(written(listing, turn, told))
            assert_is_the_conversation(sample)
            assert sample.reference_indices() == [2, 6]
            assert [each.target for each in sample.calls()] == [0, 0, 1]


@pytest.mark.parametrize("key", ["tools", "available_tools", "toolSchemas"])
def test_a_copy_of_the_records_tools_is_taken_out_of_its_prompt(key):
    copy = f"<|im_system|>tool_declare<|im_middle|>{json.dumps(WRAPPED)}<|im_end|>{SYSTEM}"
    sample = read(written(copy) | {key: json.dumps(WRAPPED)})
    assert_is_the_conversation(sample)
    assert sample.meta == {}


def test_olmos_fields_beside_the_content():
    fields = written(SYSTEM, None)
    fields["messages"][0]["functions"] = json.dumps(WRAPPED)
    fields["messages"][2]["function_calls"] = "\n".join(map(keywords, CALLS))
    assert_is_the_conversation(read(fields))


def test_a_catalog_types_the_values_and_a_log_may_hold_them(tmp_path):
    (tmp_path / "tools.json").write_text(
        json.dumps([tool("dial", code=text("Area."), tries={"type": "integer"})])
    )
    made = (
        "Dialling.\n" + function_tags({"name": "dial", "arguments": {"code": 44, "tries": 3}}) + "\nHold on."
    )
    log = {
        "request": {"messages": [user("Ring.")]},
        "response": {"choices": [{"message": said("assistant", made)}]},
    }
    source = {"path": str(tmp_path / "in.jsonl"), "tools": str(tmp_path / "tools.json")}
    (sample,) = samples(build_records(tmp_path, [log], sources=[source], **PLAIN))
    turn = sample.messages[-1]
    assert (turn.content, turn.calls[0].arguments) == ("Dialling.\nHold on.", {"code": "44", "tries": 3})


def test_names_in_brackets_may_hold_nearly_anything():
    tools = [tool("Rates"), tool("Rates (live)"), tool("/v2/fx rates")]
    made = (
        """Both. [Rates (live)(from="a), b(c=1]", top n=[-1, {'k': None}]), /v2/fx rates(), Ghost(on=true)]"""
    )
    turn = replying(made, tools).messages[-1]
    assert turn.content == "Both."
    assert [(each.name, each.arguments, each.target) for each in turn.calls] == [
        ("Rates (live)", {"from": "a), b(c=1]", "top n": [-1, {"k": None}]}, 1),
        ("/v2/fx rates", {}, 2),
        ("Ghost", {"on": True}, None),
    ]


def test_a_numbered_block_may_list_values_or_have_no_parameters():
    blocks = (
        "---- BEGIN FUNCTION #1: edit ----\nDescription: Edits.\n* Carefully.\nParameters:\n"
        "  (1) mode (string, required): How.\nAllowed values: [`view`, `2`]\n---- END FUNCTION #1 ----\n"
        "---- BEGIN FUNCTION #2: quit ----\nDescription: Ends.\n"
        "No parameters are required for this function.\n"
        "---- END FUNCTION #2 ----"
    )
    sample = read(
        {
            "messages": [
                said("system", blocks),
                user("Stop."),
                said("assistant", "<function=quit>\n</function>"),
            ]
        }
    )
    assert [each.description for each in sample.tools] == ["Edits.\n* Carefully.", "Ends."]
    assert sample.tools[0].parameters["properties"] == {"mode": text("How.") | {"enum": ["view", "2"]}}
    assert [(m.role, len(m.calls)) for m in sample.messages] == [("user", 0), ("assistant", 1)]


@pytest.mark.parametrize(
    "prompt",
    [
        'Sell these: [{"name": "Lamp", "description": "Bright.", "price": 9}]',
        'Fit {"name": "ridge", "description": "A model.", "parameters": {"alpha": 0.1}}.',
        'Reply as {"type": "object", "properties": {"name": {"type": "string"}}}',
        'Unclosed: [{"name": "a", ',
    ],
)
def test_other_json_in_a_prompt_stays(prompt):
    sample = read({"messages": [said("system", prompt), user("Hi."), said("assistant", "Hello.")]})
    assert (sample.messages[0].content, sample.tools) == (prompt, ())


@pytest.mark.parametrize(
    "reply",
    [
        "[Note] The alarm is off [1].",
        "[1, 2, 3]",
        "[get_weather(beta)](https://example.com/docs) explains it.",
        "[Sorry (no data=no answer)]",
        "I could use get_weather (if you name a city) or set_alarm().",
        "Models put calls in <tool_call> tags, or write `[set_alarm(hour=6)]` and `<function=set_alarm>`.",
        "In Python:\n```python\nprint(get_weather(city='Bonn'))\n```\nThat prints it.",
        'One tool is {"name": "set_alarm", "description": "Set an alarm."}.',
        '{"name": "Ada", "parameters": {"age": 36}}',
        'This came from get_weather: {"rain": 0}',
        "Action: drink more water.",
        "Its signature is set_alarm(hour: int).",
        "Reasoning ends at `</think>`, and stands between <think> and </think>.",
    ],
)
def test_a_reply_that_only_looks_like_a_call_stays_text(reply):
    sample = replying(reply)
    assert (sample.messages[-1].content, list(sample.calls()), len(sample.tools)) == (reply, [], 2)


ALARM = json.dumps(CALLS[2])


@pytest.mark.parametrize(
    "reply",
    [
        ALARM,
        '{"name": "unheard_of", "arguments": {}}',
        f"Setting it.\n```json\n{ALARM}\n```",
        'Sure: {"args": {"hour": 6}, "tool": "set_alarm"}',
        '{"set_alarm": {"hour": 6}}',
        '{"function": {"name": "set_alarm"}}',
        'I run <tool>set_alarm</tool> <args>{"hour": 6}</args>',
        "tool: set_alarm\narguments:\n  hour: 6",
        "Now. [set_alarm (hour=6)]\n[set_alarm (hour=7)]",
        "<function=set_alarm>\n</function>\n<parameter=hour>6</parameter>",
        "set_alarm(hour=6)",
        "```python\nset_alarm(6)\n```",
        "One moment.\n```tool_code\nprint(default_api.set_alarm(hour=6))\n```",
        "Like so:\n```\n[set_alarm(hour=6)]\n```",
        "Thought: Easy.\nAction: wake\nAction Input: 6",
        "<set_alarm>\n<hour>6</hour>\n</set_alarm>",
        '<function_calls>\n<invoke name="wake">\n</invoke>\n</function_calls>',
        "<tool_call>wake\n<arg_key>hour</arg_key>\n<arg_value>6</arg_value>\n</tool_call>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>wake",  # noqa: RUF001
        "<|channel|>commentary to=functions.wake <|message|>{}",
        "<start_function_call>call:wake{hour:6}<end_function_call>",
        "[TOOL_CALLS]wake[ARGS]{}",
        '<function=set_alarm>{"hour": 6}</function>',
        "<function=set_alarm>\n<parameter=hour>6",
        "[set_alarm(6, True)]",
        "[set_alarm(hour=six)]",
        "[set_alarm(hour=6, hour=7)]",
        "[set_alarm(hour=6), get_wea",
        "[Wake Up(hour=6)]",
        '<TOOLCALL>[{"name": "set_alarm", "kwargs": {"hour": 6}}]</TOOLCALL>',
        f"<TOOLCALL>[{ALARM}]</TOOLCALL>\n[TOOL_CALLS][{ALARM}]",
        f"Maybe <tool_call>{ALARM}</tool_call>? No.</think>It is set already.",
        f"<thinking>Maybe <tool_call>{ALARM}</tool_call>? No.</thinking>It is set already.",
        f"[THINK]Maybe <tool_call>{ALARM}</tool_call>? No.[/THINK]It is set already.",
        f"<think>Either <tool_call>{ALARM}</tool_call> or",
        f"<tool_call>{ALARM}</tool_call>\n<tool_response>ok</tool_response>\nIt is set.",
        "[set_alarm(hour=6)]\nObservation: ok\nIt is set.",
        "<|channel|>commentary to=set_alarm <|constrain|>json<|message|>{}",
        '{"tool_uses": [{"recipient_name": "functions.set_alarm", "parameters": {"hour": 6}}]}',
        "await set_alarm({hour: 6})",
        'get_weather(city: "Bonn")',
    ],
)
def test_a_call_that_cannot_be_read_never_passes_for_a_reply(reply):
    with pytest.raises(CiprError, match=r"messages\[1\]: "):
        replying(reply)


@pytest.mark.parametrize("made", ["", f"<tool_call>{ALARM}</tool_call>"])
def test_reasoning_whose_opening_tag_was_in_the_prompt_is_set_apart(made):
    turn = replying(f"Six, I guess.\n</think>\n\nVery well.{made}").messages[-1]
    assert (turn.reasoning, turn.content, len(turn.calls)) == ("Six, I guess.", "Very well.", bool(made))


def test_a_call_after_reasoning_in_other_tags_is_read():
    turn = replying(f"<scratch_pad>Six.</scratch_pad>\n<tool_call>{ALARM}</tool_call>").messages[-1]
    assert (turn.content, len(turn.calls)) == ("<scratch_pad>Six.</scratch_pad>", 1)


def test_text_may_repeat_a_turns_calls_but_not_add_to_them():
    def both(made):
        turn = assistant(
            call("set_alarm", **CALLS[2]["arguments"]), content=f"So. <tool_call>{made}</tool_call>"
        )
        return read({"messages": [user("Go."), turn], "tools": WRAPPED}).messages[-1]

    assert (both(ALARM).content, len(both(ALARM).calls)) == ("So.", 1)
    with pytest.raises(CiprError, match="other calls"):
        both(json.dumps(CALLS[0]))


def test_only_our_error_escapes_from_damaged_text():
    outcomes = set()
    for rng in rounds(3000):
        fields = json.loads(json.dumps(written(rng.choice(LISTINGS), rng.choice(TURNS), rng.choice(TOLD))))
        for _ in range(rng.randint(1, 3)):
            message = fields["messages"][rng.choice([0, 2, 2, 3])]
            message["content"] = damaged(message["content"], rng)
        try:
            sample = read(fields)
        except CiprError:
            outcomes.add("refused")
        else:  # the results show that the turn was no mere reply
            assert any(sample.calls()) or all(m.role != "tool" for m in sample.messages)
            outcomes.add("read")
    assert outcomes == {"refused", "read"}
