"""Tools, calls and results that a record of any format writes as text, the way its model saw them."""

from .....core.errors import CiprError
from .....core.linking import anchor, link_calls
from .....core.notations.base import END_THINK, THINK
from .....core.protocols.chat_completions import read_sample, write_messages
from .....core.records import Call, Message, Sample, Tool
from .calls import with_calls
from .foreign import check_no_call
from .results import results_in
from .tools import with_listed_tools


def read_written(given: Sample, catalog: tuple[Tool, ...]) -> Sample:
    """The sample with all of them in their places. `catalog` is offered if it has no tools of its own."""
    sample = with_listed_tools(given)
    is_written = sample.messages is not given.messages
    if catalog and not sample.tools:
        sample = anchor(sample.replace(tools=catalog))
    messages: list[Message] = []
    calls: tuple[Call, ...] = ()  # of the latest turn
    for number, message in enumerate(sample.messages):
        if message.role == "assistant":
            try:
                turn = with_calls(message, sample.tools)
                if turn is not message or not message.calls:
                    check_no_call(turn.content, sample)
            except CiprError as error:
                raise CiprError(f"messages[{number}]: {error}") from None
            is_written |= turn is not message
            calls = calls + turn.calls if messages and messages[-1].role == "assistant" else turn.calls
            messages.append(_with_reasoning_apart(turn))
        elif is_written and message.role != "system":
            beside = (*messages[-1:], *sample.messages[number + 1 : number + 2])
            messages += results_in(message, calls, is_alone=all(each.role != "tool" for each in beside))
        else:
            messages.append(message)
    if not is_written:
        return sample.replace(messages=tuple(messages))
    numbered = read_sample({"messages": write_messages(messages)})  # gives calls ids, and results their calls
    return link_calls(sample.replace(messages=numbered.messages))


def _with_reasoning_apart(turn: Message) -> Message:
    """Where a chat template opens the reasoning in the prompt, the reply has only the closing tag."""
    if END_THINK not in turn.content or turn.reasoning:
        return turn
    thought, _, answer = turn.content.partition(END_THINK)
    is_quoted = THINK in thought or thought.count("`") % 2
    return turn if is_quoted else turn.replace(reasoning=thought.strip(), content=answer.strip())
