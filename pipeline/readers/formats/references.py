"""Which assistant messages make up a turn, and which turns may be learned from."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ....core.errors import CiprError
from ....core.records import Call, Message, Sample

EMPTY = "an empty turn"


def with_sound_references(sample: Sample) -> Sample:
    """The sample up to its last reference, with split turns joined and no weight on what would mislead."""
    turns = [message for message in sample.messages if message.role == "assistant"]
    if len(turns) == 1 and turns[0] is sample.messages[-1] and turns[0].calls and turns[0].weight:
        return sample  # the commonest kind, which is worth the shortcut
    notes: set[str] = set()
    messages = list(_joined(sample.messages, notes))
    _check_whole(messages)
    flawed = {number: flaw for number, flaw in flaws(messages) if messages[number].weight}
    if sample.answers and flawed.get(len(messages) - 1) == EMPTY:
        del flawed[len(messages) - 1]  # it stands for what the source accepts, such as no call
    for number, flaw in flawed.items():
        messages[number] = messages[number].replace(weight=0)
        notes.add(f"{flaw}, not trained on")

    last = max((number for number, message in enumerate(messages) if message.is_reference), default=-1)
    if last < 0 or (sample.answers and max(flawed, default=-1) > last):
        cause = f", only {flawed[max(flawed)]}" if flawed else ""
        raise CiprError(f"no assistant turn to learn from{cause}")
    if last + 1 < len(messages):
        notes.add("messages after the last reference turn trimmed")
    return sample.replace(messages=tuple(messages[: last + 1])).noting(*notes) if notes else sample


def flaws(messages: Sequence[Message]) -> Iterator[tuple[int, str]]:
    """The assistant turns that would teach the wrong thing, whatever their weight, and why."""
    is_founded = True
    for number, message in enumerate(messages):
        if message.role == "user":
            is_founded = True
        elif message.role == "assistant":
            if not (message.calls or message.content.strip()):
                yield number, EMPTY
            elif not is_founded:
                yield number, "an answer whose tool result is missing"
            if message.calls and is_founded:
                is_founded = _are_answered(message.calls, _results_from(messages, number + 1))


def _check_whole(messages: Sequence[Message]) -> None:
    for number, turn in enumerate(messages):
        if turn.is_reference and not turn.calls:
            if _results_from(messages, number + 1):
                raise CiprError("a tool's result follows a reply in which no call could be read")
            if turn.content.lstrip().startswith("<think>"):
                raise CiprError("the reply was cut off: its <think> never closes")


def _joined(messages: Sequence[Message], notes: set[str]) -> Iterator[Message]:
    end = 0
    while (start := end) < len(messages):
        turn, end = messages[start], start + 1
        if turn.role == "assistant":
            while end < len(messages) and messages[end].role == "assistant":
                end += 1
            results = _results_from(messages, end) if end > start + 1 else ()
            for more in messages[start + 1 : end]:
                if _continues(turn, more, results):
                    notes.add("assistant messages in a row joined into one turn")
                    turn = turn.replace(
                        content="\n".join(filter(None, (turn.content, more.content))),
                        reasoning="\n".join(filter(None, (turn.reasoning, more.reasoning))),
                        calls=turn.calls + more.calls,
                    )
                else:
                    yield turn
                    turn = more
        yield turn


def _continues(turn: Message, more: Message, results: Sequence[Message]) -> bool:
    """What follows a call is of the same turn, unless it may stand where the call's result was lost."""
    if (turn.weight, turn.name) != (more.weight, more.name):
        return False
    return _are_answered(turn.calls, results) or not (results or more.content or more.reasoning)


def _results_from(messages: Sequence[Message], start: int) -> Sequence[Message]:
    end = start
    while end < len(messages) and messages[end].role == "tool":
        end += 1
    return messages[start:end]


def _are_answered(calls: Sequence[Call], results: Sequence[Message]) -> bool:
    """A result whose id is that of no call may be meant for any."""
    ids: list[str | None] = [call.id for call in calls]
    if not ids or ids == [result.call_id for result in results]:
        return True
    unanswered = Counter(ids) - Counter(result.call_id for result in results)
    return unanswered.total() <= sum(result.call_id not in ids for result in results)
