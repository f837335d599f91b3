"""A check's samples, drawn from logs."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...core.errors import CiprError
from ...core.jsontext import Json, loads
from ...core.pairs import Pair
from ...core.records import Sample
from ...pipeline import build
from ...pipeline.store import REJECTS
from ...pipeline.summary import describe_rejects
from ...support.console import counted, logger
from ..constraints import Constraints
from ..settings import Check
from .sampling import ASKED, SPARE, as_source, drawn, sample_size, spread, warn_untested

Turn = tuple[str, int]  # a sample's id, and the place of a reference among its messages
NO_CALL = ""  # in place of a tool's name
_SPARE_TIMES = 4


class FromLogs:
    def __init__(self, settings: Check, scratch: Path) -> None:
        if settings.writer or settings.requests:
            raise CiprError(
                f"{settings.data} has its own requests: --writer and --requests are for a catalog"
            )
        logs = _Logs(settings.data, scratch)
        if not (logs.offered or settings.tools):
            raise CiprError(
                f"{settings.data} does not say which tools were offered: add --tools, with the catalog"
            )
        called = logs.turns.keys() - {NO_CALL}
        size = sample_size(settings, len(logs.turns))
        turns = list(itertools.islice(spread(logs.turns), (1 + _SPARE_TIMES) * size))
        self._splits = {ASKED: list(logs.samples(turns[:size])), SPARE: list(logs.samples(turns[size:]))}
        total = sum(map(len, logs.turns.values()))
        logger.info(
            f"Sampled {min(size, total):,} of {counted(total, 'distinct turn')}, evenly over the tools."
        )
        asked = {
            call.name for s in self._splits[ASKED] for m in s.messages if m.is_reference for call in m.calls
        }
        warn_untested(called - asked, "raise --limit or --max-requests")
        warn_untested(logs.offered - called - asked, "the logs never call them")

    def sources(self) -> list[Json]:
        return [as_source(split, samples) for split, samples in self._splits.items() if samples]


class _Logs:
    """Read by a build, so that they may be all that a source may be, and of any size."""

    def __init__(self, source: str, folder: Path) -> None:
        manifest = {
            "sources": [{"path": source, "dedupe": True}],
            "canonicalize": False,
            "perturbations": {"read": []},
            "max_rejects": 1,
        }
        self._dataset = build(manifest, tempfile.mkdtemp(dir=folder))
        if (counts := self._dataset.info.counts).rejects:
            rejects = (self._dataset.folder / REJECTS).read_bytes().splitlines()
            logger.warning(describe_rejects(counts.samples, map(loads, rejects)))
        self.turns: dict[str, list[Turn]] = defaultdict(list)  # by the tool that they call
        self.offered: set[str] = set()
        for row in self._rows():
            self.offered.update(entry["original"] for entry in row["alignment"])
            for index, message in enumerate(loads(row["messages"], depth=100)):
                if message["role"] == "assistant" and message.get("weight", 1):
                    called = [call["function"]["name"] for call in message.get("tool_calls", ())]
                    self.turns[called[0] if called else NO_CALL].append((row["sample_id"], index))
        for turns in self.turns.values():
            turns.sort(key=drawn)

    def samples(self, turns: Sequence[Turn]) -> Iterator[Sample]:
        """With only these turns to be graded. The others are history."""
        chosen = defaultdict(set)
        for sample_id, index in turns:
            chosen[sample_id].add(index)
        for row in (row for row in self._rows() if row["sample_id"] in chosen):
            sample, own = Pair.from_row(row).canonical, chosen[row["sample_id"]]
            messages = tuple(
                message.replace(weight=0) if message.is_reference and index not in own else message
                for index, message in enumerate(sample.messages[: max(own) + 1])
            )
            answers = sample.answers if len(messages) == len(sample.messages) else None
            meta = {"id": row["source_id"] or row["sample_id"]} | Constraints.logged(sample.meta).as_meta()
            yield Sample(messages, sample.tools, answers, meta)

    def _rows(self) -> Iterator[Json]:
        return self._dataset.rows("read", "train")
