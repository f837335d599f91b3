"""Prompts and completions against published chat templates."""

import re

import pytest

import tiny
from cipr.core import CiprError
from cipr.core.protocols.chat_completions import write_messages, write_tools
from cipr.policy.rendering import Renderer
from cipr.policy.tokens import Encoder
from helpers import assistant, call, sample, text, tool, user

CONVERSATION = sample(
    messages=[
        user("Rain in Oslo?"),
        assistant(call("get_weather", city="Oslo"), reasoning_content="First thought."),
        {"role": "tool", "content": "Wet."},
        assistant(content="Yes.", reasoning_content="Second thought."),
        user("And in Rome?"),
        assistant(content="No.", weight=0),
        user("Time 5 minutes."),
        assistant(call("set_timer", minutes=5), reasoning_content="Third thought."),
    ]
)


def encoder(template, notation="auto", thinking=False):
    text = template and tiny.real_template(template)
    return Encoder(Renderer(tiny.tokenizer("merging", text), notation, thinking))


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("template", "name", "native", "opener"),
    [
        ("qwen2_5", "hermes", True, "<tool_call>"),
        ("qwen3", "hermes", True, "<tool_call>"),
        ("qwen3_5_think", "qwen-xml", True, "<tool_call>"),
        ("qwen3_coder", "qwen-xml", True, "<tool_call>"),
        ("llama3_2", "auto", True, '{"name":'),
        ("mistral_medium_3_5", "auto", True, "[TOOL_CALLS]"),
        ("lfm2_2_5", "auto", True, "<|tool_call_start|>"),
        ("olmo3_instruct", "auto", True, "<function_calls>"),
        ("smollm2", "hermes", False, "<tool_call>"),  # shows no tools
        ("lfm2", "hermes", False, "<tool_call>"),  # shows tools, but no calls
        ("gemma3", "hermes", False, "<tool_call>"),  # insists that roles alternate
        ("gemma", "hermes", False, "<tool_call>"),  # has no system role
        ("nemotron_3_nano", "qwen-xml", True, "<tool_call>"),  # omits empty reasoning
        (None, "hermes", False, "<tool_call>"),  # a base model
    ],
)
def test_auto_trains_turns_that_parse_back(template, name, native, opener, thinking):
    made = encoder(template, thinking=thinking)
    renderer, decode = made.renderer, made.renderer.tokenizer.decode
    assert (renderer.syntax.name, renderer.native, renderer.syntax.opener) == (name, native, opener)

    turns = made.encode(CONVERSATION, decisions=True)

    assert len(turns) == 3
    for turn in turns:
        assert "Start a countdown." in decode(turn.prompt)
        assert decode(turn.completion).endswith(renderer.template.stop_tokens[0])
        parsed = renderer.parse(decode(turn.completion), CONVERSATION.tools)
        assert parsed.calls == tuple(c.replace(id="", target=None) for c in turn.message.calls)
        assert parsed.content == turn.message.content
        assert turn.is_whole
        assert parsed.reasoning == (turn.message.reasoning if thinking else "")
    assert "Wet." in decode(turns[1].prompt)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think"])
def test_each_turn_is_trained_on_the_prompt_of_inference(template, thinking):
    made = encoder(template, thinking=thinking)
    for index, turn in zip((1, 3, 7), made.encode(CONVERSATION, decisions=False), strict=True):
        history = [m if thinking else m.replace(reasoning="") for m in CONVERSATION.messages[:index]]
        at_inference = made.renderer.tokenizer.apply_chat_template(
            write_messages(history),
            write_tools(CONVERSATION.tools),
            add_generation_prompt=True,
            enable_thinking=thinking,
        )
        assert list(turn.prompt) == at_inference["input_ids"]


@pytest.mark.parametrize("template", ["mistral_medium_3_5", "lfm2_2_5", "olmo3_instruct"])
def test_an_inferred_syntax_parses_parallel_calls(template):
    made = encoder(template)
    source = sample(messages=[user("Go."), assistant(*(call("get_weather", city=c) for c in "abc"))])
    (turn,) = made.encode(source, decisions=True)
    parsed = made.renderer.parse(made.renderer.tokenizer.decode(turn.completion))
    assert [c.arguments["city"] for c in parsed.calls] == ["a", "b", "c"]


@pytest.mark.parametrize(("template", "lead"), [("glm4_7", "<tool_call>"), ("gptoss", "to=functions")])
def test_a_syntax_that_we_cannot_parse_still_trains(template, lead):
    made = encoder(template, thinking=True)
    (turn,) = made.encode(sample(), decisions=True)
    assert lead in made.renderer.tokenizer.decode(turn.choices[1].root)
    with pytest.raises(CiprError, match="choose a notation"):
        made.renderer.parse(made.renderer.tokenizer.decode(turn.completion))


def test_reasoning_is_not_opened_twice():
    made = encoder("qwen3_5_think", "hermes", thinking=True)
    turn = made.encode(CONVERSATION, decisions=False)[0]
    whole = made.renderer.tokenizer.decode(turn.prompt + turn.completion)
    assert "assistant\n<think>\nFirst thought.\n</think>\n\n<tool_call>" in whole


@pytest.mark.parametrize(("template", "notation"), [("qwen3", "auto"), ("qwen2_5", "auto"), (None, "toolrl")])
def test_with_no_call_the_gate_is_read_after_the_reasoning(template, notation):
    made = encoder(template, notation, thinking=True)
    turn = made.encode(CONVERSATION, decisions=True)[1]
    root = turn.choices[0].root
    assert root == turn.completion[: len(root)]
    assert made.renderer.tokenizer.decode(root).strip().endswith("</think>")


@pytest.mark.parametrize("template", ["qwen3", "olmo3_instruct", "mistral_medium_3_5"])
def test_an_assistant_turn_may_follow_another(template):
    made = encoder(template)
    turns = [assistant(content="One moment."), assistant(call("get_weather", city="Oslo"))]
    _, second = made.encode(sample(messages=[user("Go."), *turns]), decisions=True)
    parsed = made.renderer.parse(made.renderer.tokenizer.decode(second.completion))
    assert (parsed.content, len(parsed.calls)) == ("", 1)


def test_reasoning_comes_before_the_call_where_a_template_shows_it_only_with_calls():
    made = encoder("gemma4", thinking=True)
    text = made.renderer.tokenizer.decode(made.encode(CONVERSATION, decisions=False)[0].completion)
    assert text.index("First thought.") < text.index("get_weather")


def test_a_template_that_leaves_out_a_call_is_refused_by_every_method():
    source = sample(messages=[user("Go."), assistant(*[call("get_weather", city="a")] * 2)])
    with pytest.raises(CiprError, match="leaves out a call"):
        encoder("gptoss").encode(source, decisions=False)


def test_text_that_a_template_leaves_out_is_noticed():
    source = sample(messages=[user("Go."), assistant(call("get_weather", city="a"), content="One moment.")])
    assert [encoder(name).encode(source, False)[0].is_whole for name in ("llama3_2", "qwen2_5")] == [
        False,
        True,
    ]


def system(content, role="system"):
    return {"role": role, "content": content}


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


# Those for images take no plain text.
PUBLISHED = sorted(
    path.stem
    for path in tiny.TEMPLATES.glob("*.jinja")
    if not re.search(r"_training$|^idefics|^llava|^smolvlm$", path.stem)
)
RULES = sample(
    messages=[
        system("Rule A."),
        system("Rule B.", "developer"),
        user("Request A."),
        assistant(call("get_weather", city="Value A."), reasoning_content="Thought A."),
        result("Result A."),
        assistant(content="Answer A.", reasoning_content="Thought B."),
        system("Rule C."),
        user("Request B."),
        assistant(content="Answer B."),
    ]
)
SWAPPED = sample(
    messages=[
        user("Go."),
        assistant(*(call("get_weather", city=f"Value {n}.") | {"id": f"call0000{n}"} for n in range(3))),
        *(result(f"Result {n}.", tool_call_id=f"call0000{n}") for n in (1, 2, 0)),
    ]
)


@pytest.mark.parametrize("template", PUBLISHED)
def test_no_published_template_loses_or_repeats_anything(template):
    def pieces(text, kinds):
        return re.findall(rf"(?:{kinds}) \w\.", text)

    tokenizer = tiny.tokenizer("merging", tiny.real_template(template))
    for thinking in (False, True):
        renderer = Renderer(tokenizer, "auto", thinking)
        for index in RULES.reference_indices():
            history, turn = RULES.messages[:index], RULES.messages[index]
            prompt = renderer.prompt(history, RULES.tools)
            for kinds in ("Rule", "Request|Value|Result|Answer"):
                assert pieces(prompt, kinds) == pieces(str(history), kinds)
            kinds = "Thought|Value|Answer" if thinking else "Value|Answer"
            written = renderer.completion(prompt, history, RULES.tools, turn)
            expected = pieces(f"{turn.reasoning} {turn.content} {turn.calls}", kinds)
            assert pieces(written, "Thought|Value|Answer") == expected

    if re.match(r"gptoss|llama3_1$|llama3_2", template):  # one call a turn
        with pytest.raises(CiprError, match=r"leaves out a call|single tool"):
            renderer.prompt(SWAPPED.messages, SWAPPED.tools)
    else:
        prompt = renderer.prompt(SWAPPED.messages, SWAPPED.tools)
        assert pieces(prompt, "Result") == ["Result 0.", "Result 1.", "Result 2."]


@pytest.mark.parametrize(("template", "joins"), [("qwen3", False), ("gptoss", True), ("qwen3_5_think", True)])
def test_system_messages_are_joined_only_where_the_template_needs_it(template, joins):
    renderer, chat = (
        encoder(template).renderer,
        write_messages(m.replace(reasoning="") for m in RULES.messages[:-1]),
    )
    if joins:
        chat = [system("Rule A.\n\nRule B.\n\nRule C."), *(m for m in chat if m["role"] != "system")]
    assert renderer.prompt(RULES.messages[:-1], RULES.tools) == renderer.tokenizer.apply_chat_template(
        chat, write_tools(RULES.tools), add_generation_prompt=True, enable_thinking=False, tokenize=False
    )


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v5", "gemma4_v7", "gemma4_v10", "diffusion_gemma"])
@pytest.mark.parametrize("thought", ["Hm.", ""])
def test_gemma_4_opens_its_reasoning_once_after_a_result(template, thought):
    renderer, history = encoder(template, thinking=True).renderer, CONVERSATION.messages[:3]
    prompt = renderer.prompt(history, CONVERSATION.tools)
    turn = CONVERSATION.messages[3].replace(reasoning=thought)
    whole = prompt + renderer.completion(prompt, history, CONVERSATION.tools, turn)
    is_open = thought or not prompt.endswith("<tool_response|>")
    expected = f"<|channel>thought\n{thought}\n<channel|>Yes." if is_open else "Yes."
    assert whole.partition("<tool_response|>")[2].startswith(expected)


@pytest.mark.parametrize("template", ["deepseekv3_v5", "deepseekv3_v6"])
@pytest.mark.parametrize(
    ("thinking", "expected"),
    [(True, "<think>First thought.\n</think>\n\n<tool_call>"), (False, "</think><tool_call>")],
)
def test_deepseek_is_told_to_think_by_its_own_switch(template, thinking, expected):
    made = encoder(template, thinking=thinking)
    turn = made.encode(CONVERSATION, decisions=False)[0]
    whole = made.renderer.tokenizer.decode(turn.prompt + turn.completion)
    assert whole.rpartition("Assistant")[2][2:].startswith(expected)


def test_a_notation_is_written_in_the_channel_in_which_the_template_shows_it():
    renderer, (request, turn) = encoder("gptoss", "hermes").renderer, sample().messages
    prompt = renderer.prompt([request], [])
    written = renderer.completion(prompt, [request], [], turn)
    assert renderer.prompt([request, turn, request], []).startswith(
        prompt + renderer.template.without_ending(written)
    )
    parsed = renderer.parse(written)
    assert (parsed.content, parsed.calls[0].arguments) == ("", {"city": "Oslo"})


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        (
            "gemma4",
            {"messages": [user("Go."), assistant(call("set_timer"), content="Wait."), result("Set.")]},
            "moves the text beside a call after a result",
        ),
        ("gemma4", {"messages": [user("Go."), result("Stray.")]}, "leaves out a result"),
        ("gemma4_v3", {"tools": [tool("file", type=text("Which."))]}, "leaves out an argument of a tool"),
        (
            "deepseekv3_v6",
            {"messages": [user("Go."), assistant(content="End it with </think> then."), user("Why?")]},
            "leaves out part of a reply",
        ),
    ],
)
def test_what_a_template_would_lose_is_refused_by_name(template, fields, cause):
    source = sample(**fields)
    with pytest.raises(CiprError, match=cause):
        encoder(template).renderer.prompt(source.messages, source.tools)


def test_a_text_that_also_stands_elsewhere_is_still_missed():
    forgetful = tiny.CHATML.replace("in messages", "in messages[-3:]")
    source = sample(messages=[user("Yes."), assistant(content="Yes.")] * 2 + [user("Yes.")])
    with pytest.raises(CiprError, match="leaves out a request"):
        Renderer(tiny.tokenizer(template=forgetful)).prompt(source.messages, ())
