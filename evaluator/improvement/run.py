"""`improve`, from top to bottom: pick findings, have their descriptions rewritten, and keep what helps."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from ...core.errors import CiprError
from ...core.jsontext import expect
from ...core.protocols.chat_completions import write_tools
from ...core.records import Tool
from ...support.apis import api_key, without_secrets
from ...support.console import counted, logger
from ...support.imports import require_extra
from ...support.scheduler import OverBudget, Scheduler
from ...support.storage import json_bytes
from ..checking.tasks import most_prompts, task_prompt
from ..clients import Agent, AgentClient, Client, EndpointClient, Job
from ..cost import Spending, prompt_tokens, room, too_few
from ..findings.advice import Finding, read_findings
from ..findings.causes import Cause
from ..findings.evidence import OWN, PROBES, Probe
from ..requests import EvalRequest
from ..store import FINDINGS, Provenance, RunInfo, check_same, lock_folder, save
from ..store import FORMAT_VERSION as RUN_VERSION
from ..summary import percent
from ..writer import WRITER, helper_client
from .held_out import HeldOut
from .rewrites import ATTEMPTS, Edit, Gain, ask_both, edited, harmed_tools, rewrite_prompt, write_edits
from .settings import Improvement

FORMAT_VERSION = 1
SETTINGS, REWRITES, CATALOG, DIFF = "improve.json", "rewrites.json", "tools.json", "tools.diff"
_FALSE_WINS = 0.05  # the chance that noise alone keeps any rewrite

Outcome = Literal["kept", "no_gain", "harmful", "unwritten", "untested"]


class Rewrite(Struct, frozen=True, kw_only=True):
    tools: list[str]
    cause: Cause
    outcome: Outcome
    reason: str
    edits: list[Edit] = []
    gain: Gain | None = None

    def __str__(self) -> str:
        lines = [
            f"{'Kept' if self.outcome == 'kept' else 'Not kept'}: {', '.join(self.tools)}. {self.reason}"
        ]
        if gain := self.gain:
            written = f" ({gain.model_written:,} model-written)" if gain.model_written else ""
            lines.append(
                f"  Accuracy went from {gain.before:.0%} to {gain.after:.0%} on "
                f"{counted(gain.requests, 'unseen request')}{written}, under {', '.join(gain.interfaces)}.\n"
                f"  Gain {percent(gain.difference)} points: "
                f"{gain.fixed:,} fixed, {gain.broke:,} broken, p = {gain.p_value:.2g}."
            )
        for edit in self.edits:
            place = ".".join(filter(None, (edit.tool, edit.argument)))
            lines += [f"  - {place}: {edit.old}", f"  + {place}: {edit.new}"]
        return "\n".join(lines)


class Rewrites(Struct, frozen=True, kw_only=True):
    """`rewrites.json`. Each was tried on top of those kept before it."""

    format_version: int = FORMAT_VERSION
    model_written_by: str
    rewrites: list[Rewrite]

    @property
    def kept(self) -> list[Edit]:
        return [edit for each in self.rewrites if each.outcome == "kept" for edit in each.edits]

    def __str__(self) -> str:
        if not self.rewrites:
            return "The run has no finding to improve on."
        kept, tried = sum(each.outcome == "kept" for each in self.rewrites), len(self.rewrites)
        verdict = f"Kept {kept} of {counted(tried, 'rewrite')}, model-written by {self.model_written_by}."
        return "\n\n".join([*map(str, self.rewrites), verdict])


class ImprovementCost(Struct, frozen=True):
    findings: int
    left_out: int  # further ones, for which --max-requests leaves no room
    requests: int  # at most. Retries, and asking a broken request again, come on top.
    writer_requests: int  # among them
    prompt_tokens: int  # estimated from their length

    def __str__(self) -> str:
        lines = [
            f"To ask: at most {counted(self.requests, 'request')} for {counted(self.findings, 'finding')}, "
            f"{self.writer_requests:,} of them to the writer, "
            f"with about {self.prompt_tokens:,} prompt tokens.",
            "A request that a rewrite breaks takes up to 4 more, to confirm it.",
        ]
        if self.left_out:
            lines.append(f"--max-requests leaves out {counted(self.left_out, 'more finding')}.")
        return "\n".join(lines)


class _Terms(Provenance, frozen=True, kw_only=True):
    writer: str


class _Candidate(NamedTuple):
    finding: Finding
    tools: list[Tool]  # to rewrite
    tested: list[str | None]  # whose requests it has to win on. None stands for those that need no call.
    probes: list[Probe]  # the user's own interface, and those under which its examples fail


def improve(settings: Improvement, agent: Agent | None = None) -> Rewrites:
    """Have the descriptions behind a run's worst findings rewritten. An `agent` stands in for the model."""
    settings, info, held_out, candidates, cost = _plan(settings)
    folder, writer = Path(settings.out), helper_client(settings, WRITER, settings.writer)
    clients = {"model": _model_client(settings, info, agent), WRITER: writer}
    endpoint = settings.endpoint and without_secrets(settings.endpoint)
    terms = _Terms(asking=info.asking, endpoint=endpoint, writer=settings.writer)
    result, stopped = Rewrites(model_written_by=settings.writer, rewrites=[]), None
    if not candidates:
        return result

    def job() -> Job[None]:
        for each in candidates:
            tried = _try(each, result.kept, held_out, settings, _FALSE_WINS / len(candidates))
            result.rewrites.append((yield from tried))

    with lock_folder(folder / SETTINGS, terms, RUN_VERSION, REWRITES) as (earlier, cache):
        if cache.has_answers:
            check_same(folder, "rewrites", {"writer": earlier.writer}, {"writer": terms.writer})
            terms = terms.after(earlier, folder, "rewrites", settings.reuse)
        logger.info(str(cost))
        try:
            with Spending(settings.max_requests).reported(cache) as budget:
                Scheduler(clients, cache, budget=budget).run("Improving", [job()], cost.requests, "requests")
        except OverBudget as reached:
            stopped = reached
        for each in candidates[len(result.rewrites) :]:
            result.rewrites.append(_rewrite(each, "untested", f"{stopped}: raise it, and add --reuse."))
        old, new = (json_bytes(write_tools(edited(held_out.catalog.values(), e))) for e in ([], result.kept))
        files = {
            SETTINGS: json_bytes(terms),
            REWRITES: json_bytes(result),
            CATALOG: new,
            DIFF: _diff(old, new),
        }
        save(folder, files, failure=None, has_fewer_answers=False)
    if result.kept:
        logger.info(f"Wrote {folder / DIFF}, and {folder / CATALOG} for --tools")
    return result


def estimate_improvement(settings: Improvement) -> ImprovementCost:
    """What `improve` would send. Nothing is sent or written."""
    return _plan(settings)[-1]


def _try(
    candidate: _Candidate, kept: list[Edit], held_out: HeldOut, settings: Improvement, level: float
) -> Job[Rewrite]:
    for tool in candidate.tested:
        yield from held_out.fill(tool, settings.unseen, settings.writer)
    unseen = [request for tool in candidate.tested for request in held_out.unasked(tool, settings.unseen)]
    if 0.5 ** len(unseen) > level:
        few = counted(len(unseen), "unseen request")
        reason = f"{few} cannot show a gain: raise --unseen, or give more logs or a stronger writer."
        return _rewrite(candidate, "untested", reason)
    edits = yield from write_edits(candidate.finding, edited(candidate.tools, kept))
    if not edits:
        return _rewrite(candidate, "unwritten", "The writer gave no new description in the form asked for.")

    pairings = yield from ask_both([(each, p) for p in candidate.probes for each in unseen], kept, edits)
    gain = Gain.of(pairings)
    if gain.p_value > level:
        reason = "Its gain could be noise." if gain.difference.value > 0 else "It gains nothing."
        return _rewrite(candidate, "no_gain", reason, edits, gain)
    guards = held_out.guards((edit.tool for edit in edits), candidate.tested)
    pairings += yield from ask_both([(each, OWN) for each in guards], kept, edits)
    if harmed := (yield from harmed_tools(pairings, kept, edits)):
        names = ", ".join(tool or "turns that need no call" for tool in harmed)
        return _rewrite(candidate, "harmful", f"It harms {names}.", edits, gain)
    reason = f"It wins, and harmed no tool in {counted(len(guards), 'other request')}."
    return _rewrite(candidate, "kept", reason, edits, gain)


def _rewrite(
    candidate: _Candidate, outcome: Outcome, reason: str, edits: Iterable[Edit] = (), gain: Gain | None = None
) -> Rewrite:
    tools, cause = [tool.name for tool in candidate.tools], candidate.finding.cause
    return Rewrite(tools=tools, cause=cause, outcome=outcome, reason=reason, edits=list(edits), gain=gain)


def _plan(settings: Improvement) -> tuple[Improvement, RunInfo, HeldOut, list[_Candidate], ImprovementCost]:
    run = Path(settings.run)
    info, findings = RunInfo.read(run), read_findings(run / FINDINGS)
    settings = structs.replace(settings, endpoint=settings.endpoint or info.endpoint).checked()
    settings, held_out = structs.replace(settings, api=info.asking.api), HeldOut(run, info)
    wanted = list(_candidates(findings, held_out))[: settings.findings]
    candidates, requests = list[_Candidate](), list[EvalRequest]()
    for each in wanted:
        own = list(_most_requests(each, held_out, settings.unseen))
        if (most := room(settings)) is not None and len(requests) + len(own) > most:
            if not candidates:
                raise CiprError(f"{too_few(settings, len(own), 'finding')}: raise it, or lower --unseen")
            break
        candidates.append(each)
        requests += own
    cost = ImprovementCost(
        findings=len(candidates),
        left_out=len(wanted) - len(candidates),
        requests=len(requests),
        writer_requests=sum(request.client == WRITER for request in requests),
        prompt_tokens=sum(map(prompt_tokens, requests)),
    )
    return settings, info, held_out, candidates, cost


def _candidates(findings: list[Finding], held_out: HeldOut) -> Iterator[_Candidate]:
    """No description is rewritten twice."""
    taken: set[tuple[str, str | None]] = set()
    for finding in findings:
        names = [name for name in finding.tools[:2] if name in held_out.catalog]
        places = {(name, finding.argument) for name in names}
        if places and taken.isdisjoint(places):
            taken |= places
            idle = [None] * any(not each.expected for each in finding.examples)
            interfaces = {str(OWN), *(each.interface for each in finding.examples)}
            probes = [probe for probe in PROBES if str(probe) in interfaces]
            yield _Candidate(finding, [held_out.catalog[name] for name in names], [*names, *idle], probes)


def _most_requests(candidate: _Candidate, held_out: HeldOut, unseen: int) -> Iterator[EvalRequest]:
    """Stand-ins for all that it may send."""
    for tool in candidate.tools:
        yield from [rewrite_prompt(candidate.finding, candidate.tools, tool.name)] * ATTEMPTS
        yield from [task_prompt(tool, unseen)] * most_prompts(held_out.to_write(tool.name, unseen))
    for name in candidate.tested:
        yield from held_out.stand_ins(name, unseen) * len(candidate.probes) * 2
    yield from held_out.guards((tool.name for tool in candidate.tools), candidate.tested) * 2


def _model_client(settings: Improvement, info: RunInfo, agent: Agent | None) -> Client:
    """It is asked as it was in the run."""
    if agent:
        return AgentClient(agent, settings.concurrency)
    if settings.endpoint:
        key = api_key(settings.endpoint, settings.api_key_env, "--api-key-env")
        extra_body = expect(settings.extra_body or info.asking.extra_body, dict, "--extra-body")
        return EndpointClient(settings.endpoint, key, extra_body, info.asking, settings)
    if not info.asking.weights:
        raise CiprError(f"an agent answered in {settings.run}: pass it to `improve`, or give an --endpoint")
    require_extra("train", "a local model")
    from ..local import LocalClient

    return LocalClient(info.asking, settings.concurrency)


def _diff(old: bytes, new: bytes) -> bytes:
    a, b = ([line.decode() for line in text.splitlines(keepends=True)] for text in (old, new))
    return "".join(difflib.unified_diff(a, b, f"a/{CATALOG}", f"b/{CATALOG}")).encode()
