"""`findings.json`: which tools go wrong, what shows it, and what to do."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

import msgspec
from msgspec import Struct

from ...core.errors import CiprError
from ...support.console import counted
from ...support.storage import decode_versioned
from ...transforms.words import stems
from .causes import Cause, Fault, Miss, find_faults
from .evidence import OWN, Evidence, Example

FORMAT_VERSION = 1
TITLES: dict[Cause, str] = {
    "alike_descriptions": "The descriptions do not tell them apart",
    "misleading_name": "A name misleads",
    "position": "Position decides",
    "vague_argument": "An argument is vague",
    "leans_on_name": "The model leans on the name",
    "unclear": "The cause is unclear",
}
_ARGUMENT_FAULTS = {
    "missing_argument": ("leaving it out", "when to give it, or make it required"),
    "extra_argument": ("giving it unasked", "when to leave it out, or declare its default"),
    "wrong_type": ("its type", "which type it takes, with an example"),
    "wrong_value": ("its value", "what it takes and in what form, with an example or an enum"),
}
_EXAMPLES = 4


class Finding(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    tools: list[str]  # the first is the one to look at, and the second the one it is most confused with
    cause: Cause
    argument: str | None
    evidence: str
    advice: str
    requests: int  # that were asked of these tools
    affected: int  # those among them that show the fault
    failing: int  # those among these that fail under the user's own interface
    p_value: float | None
    examples: list[Example]

    @property
    def subject(self) -> str:
        more = f" and {len(self.tools) - 3} more" if len(self.tools) > 3 else ""
        return ", ".join(self.tools[:3]) + more + (f" ({self.argument})" if self.argument else "")

    @property
    def harm(self) -> float:
        """A request that fails today counts double, and so does a fault with a remedy to hand."""
        if self.cause == "leans_on_name":  # a risk, which must not outrank faults by spanning many tools
            return self.affected / len(self.tools) / 2
        return (self.affected + self.failing) / (2 if self.cause == "unclear" else 1)


def diagnose(evidence: Evidence) -> list[Finding]:
    """Worst first."""
    findings = (_finding(fault, evidence) for fault in find_faults(evidence))
    return sorted(findings, key=lambda each: (-each.harm, -each.affected / each.requests, each.tools))


def read_findings(path: Path) -> list[Finding]:
    try:
        entries = msgspec.json.decode(path.read_bytes(), type=list[msgspec.Raw])
    except (OSError, msgspec.DecodeError):
        raise CiprError(f"{path} is missing or damaged. Run: cipr-eval regrade {path.parent}") from None
    return [decode_versioned(bytes(each), str(path), Finding, FORMAT_VERSION) for each in entries]


def top_findings(findings: Sequence[Finding], most: int = 3) -> str:
    """For the terminal."""
    lines = [f"{counted(len(findings), 'finding')}{', the worst first' if len(findings) > 1 else ''}"]
    for number, each in enumerate(findings[:most], 1):
        lines.append(f"\n{number}. {TITLES[each.cause]}: {each.subject}")
        for text in (each.evidence, each.advice):
            lines += textwrap.wrap(text, 100, initial_indent="   ", subsequent_indent="   ")
    return "\n".join(lines) if findings else "No tool stands out."


def _finding(fault: Fault, evidence: Evidence) -> Finding:
    tools, cases = fault.tools, fault.cases
    if fault.cause == "misleading_name" and len(tools) == 2:
        tools = _culprit_first(tools, fault)
    requests = sum(len(evidence.cases[tool]) for tool in {case.tool for case in cases})
    failing = sum(probe == OWN for _, probe in fault.misses)
    seen, advice = _explained(fault, tools, f"{len(cases):,} of {counted(requests, 'request')}", failing)
    return Finding(
        tools=tools,
        cause=fault.cause,
        argument=fault.argument,
        evidence=seen,
        advice=advice,
        requests=requests,
        affected=len(cases),
        failing=failing,
        p_value=fault.p_value,
        examples=[case.example(probe) for case, probe in _telling(fault.misses, tools[0])[:_EXAMPLES]],
    )


def _telling(misses: list[Miss], chief: str) -> list[Miss]:
    """One for each request, the tools taking turns. First the `chief` tool's, and the user's interface's."""
    first: dict[object, tuple[int, Miss]] = {}
    taken: Counter[str | None] = Counter()
    for miss in sorted(misses, key=lambda miss: miss.probe):
        if miss.case not in first:
            first[miss.case] = taken[miss.case.tool], miss
            taken[miss.case.tool] += 1
    in_turn = [miss for _, miss in sorted(first.values(), key=itemgetter(0))]
    return sorted(in_turn, key=lambda m: (chief not in (m.case.tool, m.attempt.picked), m.probe != OWN))


def _culprit_first(pair: list[str], fault: Fault) -> list[str]:
    """A name may repel its own requests or draw another's. The one more like the other's job is blamed."""
    jobs = {name: stems(tool.description) for name in pair for c in fault.cases if (tool := c.offered(name))}

    def fit(name: str) -> int:
        return sum(len(stems(name) & job) * (1 if other == name else -1) for other, job in jobs.items())

    missed, drawing = pair
    return pair if fit(missed) < fit(drawing) else [drawing, missed]


def _explained(fault: Fault, tools: list[str], share: str, failing: int) -> tuple[str, str]:
    """What was seen, and what to do."""
    tool, pair, first = tools[0], " and ".join(tools[:2]), fault.misses[0]
    match fault.cause:
        case "alike_descriptions":
            seen = f"One was taken for the other in {share}"
            if fault.copies:
                has_one = (own := first.case.offered(first.case.tool)) and own.description.strip()
                seen = f"They have {'the same' if has_one else 'no'} description, and were missed in {share}"
            if failing < len(fault.cases):
                now = f"in {failing:,} of them" if failing else "though never"
                seen += f", {now} under your own names and order"
            return f"{seen}.", f"Rewrite the descriptions of {pair}, so that each says when it is the one."
        case "misleading_name":
            return (
                f"In {share}, the model missed the tool under your names and found it under canonical ones.",
                f"Rename {tool}, so that its name says what its description says.",
            )
        case "leans_on_name":
            return (
                f"In {share}, the model found the tool under your names and missed it under canonical ones.",
                _advice_on_leaning(fault, tools),
            )
        case "position" if tools[2:] and 2 * sum(c.keeps_its_place for c in fault.cases) > len(fault.cases):
            return (
                f"In {share}, the model took what stood in one place of the list, whichever tool that was.",
                "Offer fewer tools at once, or try another model.",
            )
        case "position":
            remedy = f"make the descriptions of {pair} say when to use which" if tools[1:] else f"move {tool}"
            return (
                f"In {share}, the model found the tool in one order of the list and missed it in another.",
                f"Offer fewer tools at once, or {remedy}.",
            )
        case "vague_argument":
            [(failure, _)] = Counter(str(miss.attempt.failure) for miss in fault.misses).most_common(1)
            how, what = _ARGUMENT_FAULTS[failure]
            return (
                f"In {share}, the model picked {tool} and got {fault.argument} wrong, mostly by {how}.",
                f"Describe the argument {fault.argument} of {tool}: say {what}.",
            )
        case "unclear":
            return _unexplained(fault.misses, tool, share)


def _advice_on_leaning(fault: Fault, tools: list[str]) -> str:
    said = {name: stems(tool.description) for name in tools for c in fault.cases if (tool := c.offered(name))}
    if lacking := [name for name in tools if not stems(name) <= said.get(name, set())]:
        return f"Make the description of {lacking[0]} say all that its name does, or a rename will break it."
    return "The model overlooks a description that says what the name does. Test any rename first."


def _unexplained(misses: list[Miss], tool: str, share: str) -> tuple[str, str]:
    attempts = [miss.attempt for miss in misses]
    if attempts[0].expected is None:
        return (
            f"The model called {tool} in {share} that needed no call.",
            f"Say in the description of {tool} when not to use it.",
        )
    failures = Counter(str(each.failure).replace("_", " ") for each in attempts)
    seen = f"{tool} failed {share}: {', '.join(f'{name} ({n:,})' for name, n in failures.most_common())}."
    [((picked, argument), _)] = Counter((each.picked, each.argument) for each in attempts).most_common(1)
    if 2 * sum(each.failure == "malformed_output" for each in attempts) > len(attempts):
        return seen, (
            "Read the replies. If they hold whole calls, the server has not parsed them: turn on its tool "
            "parser, or pass --notation hermes. If they end early, raise --max-new-tokens."
        )
    if picked is None:
        return seen, f"See whether the description of {tool} covers such requests, in the words they use."
    if argument is not None and len({(each.argument, each.failure) for each in attempts}) == 1:
        how, what = _ARGUMENT_FAULTS[str(attempts[0].failure)]
        seen = f"In {share}, the model got {argument} wrong by {how}, which may yet be chance."
        return seen, f"Describe the argument {argument} of {tool}: say {what}."
    if argument is not None:
        return seen, f"See whether these requests and the schema of {tool} settle what {argument} should be."
    if not misses[0].case.offered(picked):
        return (
            seen,
            f"The model asks for {picked}, which is not on offer: see whether {tool} needs that name.",
        )
    if picked != tool:
        return seen, f"Read why they went to {picked}, or ask more requests to tell the cause."
    return seen, f"Say in the description of {tool} how much one call can do."
