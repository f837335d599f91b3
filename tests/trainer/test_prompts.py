"""Prompts and completions against published chat templates."""

import pytest

import tiny
from cipr.core import CiprError
from cipr.core.chat import write_messages, write_tools
from cipr.trainer.encoding import Encoder
from cipr.trainer.prompts import Prompter
from helpers import assistant, call, sample, user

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
    return Encoder(Prompter(tiny.tokenizer("merging", text), notation, thinking))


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
    prompter, decode = made.prompter, made.prompter.tokenizer.decode
    assert (prompter.syntax.name, prompter.native, prompter.syntax.opener) == (name, native, opener)

    turns = made.encode(CONVERSATION, decisions=True)

    assert len(turns) == 3
    for turn in turns:
        assert "Start a countdown." in decode(turn.prompt)
        assert decode(turn.completion).endswith(prompter.template.stop_tokens[0])
        parsed = prompter.parse(decode(turn.completion), CONVERSATION.tools)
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
        at_inference = made.prompter.tokenizer.apply_chat_template(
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
    parsed = made.prompter.parse(made.prompter.tokenizer.decode(turn.completion))
    assert [c.arguments["city"] for c in parsed.calls] == ["a", "b", "c"]


@pytest.mark.parametrize(("template", "lead"), [("glm4_7", "<tool_call>"), ("gptoss", "to=functions")])
def test_a_syntax_that_we_cannot_parse_still_trains(template, lead):
    made = encoder(template, thinking=True)
    (turn,) = made.encode(sample(), decisions=True)
    assert lead in made.prompter.tokenizer.decode(turn.choices[1].root)
    with pytest.raises(CiprError, match="choose a notation"):
        made.prompter.parse(made.prompter.tokenizer.decode(turn.completion))


def test_reasoning_is_not_opened_twice():
    made = encoder("qwen3_5_think", "hermes", thinking=True)
    turn = made.encode(CONVERSATION, decisions=False)[0]
    whole = made.prompter.tokenizer.decode(turn.prompt + turn.completion)
    assert "assistant\n<think>\nFirst thought.\n</think>\n\n<tool_call>" in whole


@pytest.mark.parametrize(("template", "notation"), [("qwen3", "auto"), ("qwen2_5", "auto"), (None, "toolrl")])
def test_with_no_call_the_gate_is_read_after_the_reasoning(template, notation):
    made = encoder(template, notation, thinking=True)
    turn = made.encode(CONVERSATION, decisions=True)[1]
    root = turn.choices[0].root
    assert root == turn.completion[: len(root)]
    assert made.prompter.tokenizer.decode(root).strip().endswith("</think>")


@pytest.mark.parametrize("template", ["qwen3", "olmo3_instruct", "mistral_medium_3_5"])
def test_an_assistant_turn_may_follow_another(template):
    made = encoder(template)
    turns = [assistant(content="One moment."), assistant(call("get_weather", city="Oslo"))]
    _, second = made.encode(sample(messages=[user("Go."), *turns]), decisions=True)
    parsed = made.prompter.parse(made.prompter.tokenizer.decode(second.completion))
    assert (parsed.content, len(parsed.calls)) == ("", 1)


def test_reasoning_comes_before_the_call_where_a_template_shows_it_only_with_calls():
    made = encoder("gemma4", thinking=True)
    text = made.prompter.tokenizer.decode(made.encode(CONVERSATION, decisions=False)[0].completion)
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
