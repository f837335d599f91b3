"""What a rollout earns."""

import contextlib
import math
import numbers
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..core.errors import CiprError, explain
from ..core.grading import grade
from ..core.jsontext import expect, loads
from ..core.notations import NOTATIONS
from ..core.notations.base import THINK
from ..core.records import Call
from ..support.imports import load_function
from .rollouts import Reward, Rollout

_MOST = 3  # correctness runs from minus this to this
_BLOCKS = {
    "think": r"<think>.*?</think>",
    "tool_call": r"<tool_call>\n.*?\n</tool_call>",
    "response": r"<response>.*?</response>",
}


def toolrl(rollout: Rollout) -> float:
    """Format, 0 or 1, plus correctness, from -3 to 3 (Qian et al., arXiv 2504.13958)."""
    wanted, reply = rollout.reference, rollout.reply
    blocks = {
        "think": rollout.thinking,
        "tool_call": bool(wanted.calls),
        "response": bool(wanted.content.strip() or not wanted.calls),
    }
    if rollout.notation == "toolrl":  # its own rules read the text, more strictly than our parser does
        is_formatted, calls = _has_exactly(blocks, rollout.text), _first_block(rollout.text)
    else:
        thinks = rollout.text.lstrip().startswith(THINK) or (reply and reply.reasoning)
        found = reply and {"think": thinks, "tool_call": reply.calls, "response": reply.content}
        is_formatted = bool(found and all(bool(found[name]) == blocks[name] for name in blocks))
        is_formatted &= rollout.flaw != "cut_off"
        calls = reply.calls if reply else ()
    if rollout.notation == "qwen-xml":
        # It cannot write "1" apart from 1, so the gold is read as a rollout is.
        with contextlib.suppress(CiprError):
            xml = NOTATIONS["qwen-xml"]
            wanted = xml.parse(xml.write_calls(wanted.calls), rollout.sample.tools)
    return is_formatted + _correctness(calls, wanted.calls)


def grader(rollout: Rollout) -> float:
    """1 for a reply that `cipr-eval` would count as right, else 0. Saying nothing is not abstaining."""
    return float(rollout.flaw != "empty" and grade(rollout.sample, rollout.reply, rollout.turn).correct)


def _has_exactly(blocks: dict[str, bool], text: str) -> bool:
    names = [name for name in blocks if blocks[name]]
    tags = (tag for name in names if name != "think" for tag in (f"<{name}>", f"</{name}>"))
    in_order = re.fullmatch("\n".join(_BLOCKS[name] for name in names), text.strip(), re.DOTALL)
    return bool(in_order) and all(text.count(tag) == 1 for tag in tags)


def _first_block(text: str) -> Sequence[Call]:
    """None of the calls, if any line of it is not one."""
    if "<tool_call>" not in text or "</tool_call>" not in text:
        return ()
    lines = text.split("<tool_call>")[1].partition("</tool_call>")[0].strip().split("\n")
    try:
        written = [expect(loads(line), dict, "a call") for line in lines]
        calls = [Call(expect(each.get("name"), str, "its name"), each["parameters"]) for each in written]
    except (CiprError, KeyError):
        return ()
    return calls if all(isinstance(call.arguments, dict) for call in calls) else ()


def _correctness(made: Sequence[Call], wanted: Sequence[Call]) -> float:
    if not wanted:
        return 0
    score, unused = _jaccard((call.name for call in made), (call.name for call in wanted)), list(made)
    for gold in wanted:
        scores = [_likeness(call, gold) for call in unused]
        if max(scores, default=0) > 0:
            score += max(scores)
            del unused[scores.index(max(scores))]
    return 2 * _MOST * score / (1 + sum(1 + len(gold.arguments) for gold in wanted)) - _MOST


def _likeness(call: Call, gold: Call) -> float:
    equal = sum(
        key in call.arguments and call.arguments[key] == value for key, value in gold.arguments.items()
    )
    return _jaccard(call.arguments, gold.arguments) + equal if call.name == gold.name else 0


def _jaccard(some: Iterable[str], others: Iterable[str]) -> float:
    one, other = Counter(list(some)), Counter(list(others))
    return (one & other).total() / (one | other).total() if one or other else 1


REWARDS: dict[str, Reward] = {"toolrl": toolrl, "grader": grader}


def load_reward(name: str, twin_penalty: float) -> Reward:
    function = load_function("reward", name, REWARDS, Path())

    def reward(rollout: Rollout) -> float:
        try:
            value = function(rollout)
        except Exception as error:
            raise CiprError(f"reward {name}: {explain(error)}") from error
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise CiprError(f"reward {name} returned {value!r}, not a finite number")
        return float(value) - twin_penalty * rollout.calls_a_twin

    return reward
