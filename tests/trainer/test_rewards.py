"""ToolRL's reward, worked out by hand."""

import pytest

import tiny
from cipr.core import NOTATIONS, CiprError
from cipr.policy.engine import Completion
from cipr.trainer import Policy, Rollout
from cipr.trainer.rewards import grader, load_reward, toolrl
from helpers import assistant, call, pair_of, reply, sample, user

OSLO, TIMER = call("get_weather", city="Oslo"), call("set_timer", minutes=5, label="tea")
POLICIES = {name: Policy(tiny.model(), tiny.tokenizer(), name, thinking=True) for name in NOTATIONS}


def rollout(text, reference, notation="toolrl", ends=True):
    policy = POLICIES[notation]
    tokens = (*policy.tokenizer.encode(text), *policy.stop_tokens[:ends])
    source = sample(messages=[user("Go."), reference]) if isinstance(reference, dict) else reference
    return Rollout.of(policy, source, 0, Completion(tokens, "stop" if ends else "length"))


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize(
    ("made", "gold", "expected"),
    [
        (reply(OSLO, TIMER), [OSLO, TIMER], 4),
        (reply(TIMER, OSLO), [OSLO, TIMER], 4),
        # With both calls, S is out of 1 + (1 + 1) + (1 + 2) = 6.
        (reply(OSLO), [OSLO, TIMER], 1 + 6 * (1 / 2 + 2) / 6 - 3),
        (reply(OSLO, call("set_timer", minutes=6)), [OSLO, TIMER], 1 + 6 * (1 + 2 + 1 / 2) / 6 - 3),
        # With one, out of 1 + (1 + 1) = 3.
        (reply(call("get_weather", city="oslo")), [OSLO], 1 + 6 * (1 + 1) / 3 - 3),
        (reply(OSLO, OSLO), [OSLO], 1 + 6 * (1 / 2 + 2) / 3 - 3),
        (reply(call("get_weather", town="Oslo")), [OSLO], 1 + 6 * 1 / 3 - 3),
        (reply(call("other", city="Oslo")), [OSLO], 1 - 3),
        (reply(call("get_weather")), [call("get_weather")], 4),
        # The first gold call takes the only prediction, though the second would fit it better.
        (reply(OSLO), [call("get_weather", city="Rome"), OSLO], 1 + 6 * (1 / 2 + 1) / 5 - 3),
        (reply(OSLO, content="Here."), [OSLO], 0 + 3),
        (reply(content="No."), [OSLO], 0 - 3),
        (reply(content="No."), [], 1),
        (reply(OSLO), [], 0),
    ],
)
def test_in_every_notation(notation, made, gold, expected):
    reference = assistant(*gold, content="" if gold else "Sorry.")
    text = NOTATIONS[notation].write_turn(made.replace(reasoning="So."))
    assert toolrl(rollout(text, reference, notation)) == pytest.approx(expected)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_think"])
@pytest.mark.parametrize("notation", ["auto", *NOTATIONS])
def test_a_gold_earns_the_most_even_if_it_breaks_its_schema(template, notation):
    policy = Policy(
        tiny.model(), tiny.tokenizer(template=tiny.real_template(template)), notation, thinking=True
    )
    source = sample(
        messages=[user("Go."), assistant(call("set_timer", minutes="5"), reasoning_content="So.")]
    )
    (turn,) = policy.encoder.encode(source, decisions=False)
    assert toolrl(Rollout.of(policy, source, 0, Completion(turn.completion, "stop"))) == 4


def test_a_reply_that_is_cut_off_loses_the_format_point():
    text = "<think></think>Well"
    assert [toolrl(rollout(text, assistant(content="No."), "hermes", ends)) for ends in (True, False)] == [
        1,
        0,
    ]


LINE = '{"name": "get_weather", "parameters": {"city": "Oslo"}}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f" <think>a</think>\n<tool_call>\n{LINE}\n</tool_call>\n", 4),
        (f"<tool_call>\n{LINE}\n</tool_call>", 3),
        (f"<think>a</think>\n\n<tool_call>\n{LINE}\n</tool_call>", 3),
        (f"<think>a</think>\n<tool_call>{LINE}</tool_call>", 3),
        (f"<think>a</think>\n<tool_call>\n{LINE}\n</tool_call>\n<tool_call>\nx\n</tool_call>", 3),
        (f"<think>a</think>\n<tool_call>\n{LINE}\noops\n</tool_call>", 1 - 3),
        (f"<think>a</think>\n<tool_call>\n{LINE.replace('parameters', 'arguments')}\n</tool_call>", 1 - 3),
        (f"<think>a</think>\n<tool_call>\n{LINE}", -3),
    ],
)
def test_toolrls_own_layout(text, expected):
    assert toolrl(rollout(text, assistant(OSLO))) == expected


def test_flaws_and_the_other_rewards(tmp_path):
    side = pair_of(sample()).perturbed
    right, twin = side.messages[-1].calls[0].name, next(t.name for t in side.tools if t.origin.role == "twin")
    texts = [f"[{right}(arg_01='Oslo')]", f"[{twin}()]", "[other()]", "[other(", ""]
    rollouts = [rollout(text, side, "pythonic") for text in texts] + [
        rollout("Well", side, "pythonic", ends=False)
    ]
    assert [each.flaw for each in rollouts] == [None, None, "undeclared", "malformed", "empty", "cut_off"]
    assert list(map(grader, rollouts)) == [1, 0, 0, 0, 0, 0]
    assert grader(rollout("", assistant(content="No."), "pythonic")) == 0
    assert list(map(load_reward("grader", 0.5), rollouts[:3])) == [1, -0.5, 0]

    (tmp_path / "mine.py").write_text("def size(r): return len(r.text)\ndef bad(r): return float('nan')")
    assert load_reward(f"{tmp_path}/mine.py:size", 0)(rollouts[2]) == 9
    with pytest.raises(CiprError, match="returned nan, not a finite number"):
        load_reward(f"{tmp_path}/mine.py:bad", 0)(rollouts[0])
