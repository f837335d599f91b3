"""A run of episodes on disk: each episode as it ends, and at last all of them as a table."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from ...core.jsontext import dumps
from ...core.protocols.chat_completions import write_messages, write_tools
from ...episodes.asking import NOT_SCORED, Ending
from ...episodes.records import Figures, Trajectory
from ...support.storage import atomic_path
from ..store import Provenance, arrow_schema, end_last_line

FORMAT_VERSION = 1
SETTINGS, JOURNAL = "episodes.json", "played.jsonl"
EPISODES, PASSING = "episodes.parquet", "passing.jsonl"
_ROWS_A_GROUP = 256


class EpisodesInfo(Provenance, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    environment: str
    environment_version: str
    user_model: str | None
    seed: int
    trials: int


class Outcome(Struct, frozen=True, kw_only=True):
    """All that the figures need of an episode."""

    task_id: str
    perturbation: str
    trial: int
    reward: float | None  # None if it was not the agent that failed, or the task cannot be scored
    passed: bool | None
    ending: Ending
    cause: str
    replies: int
    prompt_tokens: int | None
    output_tokens: int | None
    cut_off: int = 0  # replies that reached the limit of new tokens
    malformed: int = 0  # replies that could not be parsed
    figures: str  # JSON, as all the columns that follow

    @property
    def tokens(self) -> int | None:
        if self.prompt_tokens is None or self.output_tokens is None:
            return None
        return self.prompt_tokens + self.output_tokens

    def own_figures(self) -> Figures:
        return msgspec.json.decode(self.figures, type=Figures)


class Row(Outcome, frozen=True, kw_only=True):
    """Of `episodes.parquet`."""

    messages: str  # the calls that ran and their true results, in real names
    tools: str
    shown_messages: str  # what the agent saw and wrote
    shown_tools: str
    actions: str  # for each reply, what it called, in real names
    events: str

    @classmethod
    def of(cls, task_id: str, perturbation: str, trial: int, played: Trajectory) -> Self:
        score = played.score
        return cls(
            task_id=task_id,
            perturbation=perturbation,
            trial=trial,
            reward=score.reward,
            passed=None if score.reward is None else score.passed,
            ending=played.ending,
            cause=score.cause,
            replies=len(played.actions),
            prompt_tokens=played.prompt_tokens,
            output_tokens=played.output_tokens,
            cut_off=len([*played.events_of("cut_off")]),
            malformed=len([*played.events_of("malformed")]),
            figures=dumps(score.figures),
            messages=dumps(write_messages(played.real.messages)),
            tools=dumps(write_tools(played.real.tools)),
            shown_messages=dumps(write_messages(played.shown.messages)),
            shown_tools=dumps(write_tools(played.shown.tools)),
            actions=dumps(
                [[{"name": c.name, "arguments": c.arguments} for c in calls] for calls in played.actions]
            ),
            events=dumps(played.events),
        )


class _Line(Struct):
    key: str
    episode: msgspec.Raw  # null where the perturbation cannot apply


class Played(NamedTuple):
    outcome: Outcome
    offset: int  # of its line in the journal


class Journal:
    """`played.jsonl`, which only grows. Trajectories stay on disk until they are needed."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.finished: dict[str, Played | None] = {}  # by key: those that need not be played again
        file.seek(0)
        for line in file:
            try:
                self._note(line, file.tell() - len(line))
            except (msgspec.DecodeError, UnicodeError):
                continue  # cut by a kill, and so played again
        end_last_line(file)

    def add(self, key: str, row: Row | None) -> Played | None:
        line = msgspec.json.encode({"key": key, "episode": row}) + b"\n"
        offset = self._file.seek(0, 2)
        self._file.write(line)
        self._file.flush()
        return self._note(line, offset)

    def _note(self, text: bytes, offset: int) -> Played | None:
        line = msgspec.json.decode(text, type=_Line)
        outcome = msgspec.json.decode(line.episode, type=Outcome | None)
        played = Played(outcome, offset) if outcome else None
        if not (outcome and outcome.ending in NOT_SCORED):
            self.finished[line.key] = played
        return played

    def row(self, played: Played) -> Row:
        self._file.seek(played.offset)
        return msgspec.json.decode(msgspec.json.decode(self._file.readline(), type=_Line).episode, type=Row)


def write_episodes(path: Path, rows: Iterator[Row]) -> None:
    schema = arrow_schema(Row).with_metadata({"format_version": str(FORMAT_VERSION)})
    with atomic_path(path) as partial, pq.ParquetWriter(partial, schema, compression="zstd") as writer:
        while group := list(itertools.islice(rows, _ROWS_A_GROUP)):
            writer.write_table(pa.Table.from_pylist(msgspec.to_builtins(group), schema))


def write_passing(path: Path, rows: Iterable[Row]) -> int:
    """As a source for `cipr-data build`, with each distinct conversation once. Returns how many."""
    seen = set()
    with atomic_path(path) as partial, partial.open("wb") as file:
        for row in rows:
            # BFCL passes a call in a turn that wants none, but that is nothing to learn from.
            mark = row.task_id, hash(row.messages)
            if mark not in seen and row.own_figures().get("abstained", True):
                seen.add(mark)
                messages, tools = msgspec.Raw(row.messages), msgspec.Raw(row.tools)
                file.write(
                    msgspec.json.encode({"id": row.task_id, "messages": messages, "tools": tools}) + b"\n"
                )
    return len(seen)


def rows_in(path: Path) -> int:
    try:
        return int(pq.read_metadata(path).num_rows)
    except pa.ArrowException:
        return 0
