"""Putting messages in the places where a prompt can show them."""

from collections.abc import Sequence

from .records import Message


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """For chat templates that would drop or refuse any but a first."""
    texts = [message.content for message in messages if message.role == "system"]
    others = [message for message in messages if message.role != "system"]
    return [Message("system", "\n\n".join(filter(None, texts))), *others] if texts else others


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Calls finish in any order. Most prompts show no ids, so only its place says what a result answers."""
    return [messages[place] for place in call_order(messages)]


def call_order(messages: Sequence[Message]) -> list[int]:
    """The messages' places. The results between two assistant turns change places, and nothing else moves."""
    waiting: dict[str | None, list[tuple[int, int]]] = {}  # by id, which several calls may bear
    rounds: list[dict[int, tuple[int, int]]] = [{}]  # for each result's place, that of its call
    for place, message in enumerate(messages):
        if message.role == "assistant":
            rounds.append({})
            waiting |= {call.id: [] for call in message.calls}
            for number, call in enumerate(message.calls):
                waiting[call.id].append((place, number))
        elif message.role == "tool" and (calls := waiting.get(message.call_id)):
            named = (at for at in calls if messages[at[0]].calls[at[1]].name == message.name)
            rounds[-1][place] = answered = next(named, calls[0])
            if len(calls) > 1:
                calls.remove(answered)
    order = list(range(len(messages)))
    for results in rounds:
        for place, result in zip(results, sorted(results, key=results.__getitem__), strict=True):
            order[place] = result
    return order
