"""Building the shards of one slice. Every engine runs this function, and nothing else."""

import math
import random
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import msgspec

from ..core.jsontext import dumps
from ..core.sharing import Pool, sharing
from ..support.memory import few_collections
from ..support.storage import Storage
from .output import DONE, scratch
from .plan import Plan, Slice
from .rows import Rejected, Sides, TaskSetup
from .store import Shard
from .writer import ShardWriter

_RECORDS_A_REPORT = 64
SCHEMA_POOL = Pool()  # of this process, from one slice to the next


class Task(NamedTuple):
    """Some of the perturbations of one slice."""

    slice: Slice
    keys: dict[str, str]  # for each perturbation, the key of the finished work
    stride: int = 1  # a trial builds one record in so many


class Receipt(msgspec.Struct):
    """Written last, when one perturbation of one slice is whole."""

    shards: list[Shard]
    samples: int
    notes: dict[str, int]
    skipped_in_prepare: dict[str, int]
    skipped_steps: dict[str, int]


def receipt_path(key: str) -> str:
    return f"{DONE}/{key}.json"


def rejects_path(key: str) -> str:
    return f"{DONE}/{key}.jsonl"


def build_slice(
    plan: Plan, out: Storage, task: Task, advance: Callable[[int], None] = lambda _: None
) -> None:
    """Put in the work folder a shard for each perturbation and split that the task has rows for."""
    records, setup = task.slice.read(out), TaskSetup(plan)
    if task.stride > 1:
        count = math.ceil(len(records) / task.stride)
        drawn = random.Random(task.slice.number).sample(range(len(records)), count)
        records = [records[index] for index in sorted(drawn)]
    rejects: list[str] = []
    notes: Counter[str] = Counter()
    skipped_in_prepare: Counter[str] = Counter()
    skipped = {name: Counter[str]() for name in task.keys}
    writers: dict[tuple[str, str], ShardWriter] = {}
    rows_a_record = len(task.keys) * plan.manifest.variants

    with scratch(out) as folder, sharing(SCHEMA_POOL), few_collections(), ExitStack() as stack:
        for done, (index, raw) in enumerate(records, 1):
            if done % _RECORDS_A_REPORT == 0:
                advance(_RECORDS_A_REPORT * rows_a_record)
            try:
                sides = Sides(setup, setup.readings[index], raw)
            except Rejected as reason:
                place = {"file": setup.readings[index].shown, "record": raw.number, "line": raw.line}
                rejects.append(dumps(place | {"reason": str(reason)}) + "\n")
                continue
            if sides.notes:
                notes.update(sides.notes)
            if sides.skipped_in_prepare:
                skipped_in_prepare.update(sides.skipped_in_prepare)
            for name in task.keys:
                if (key := (name, sides.split)) not in writers:
                    writers[key] = stack.enter_context(ShardWriter(folder, *key, task.slice.number))
                for row in sides.rows(name):
                    writers[key].add(row)
                    if row["skipped"]:
                        skipped[name].update(row["skipped"])
        advance(len(records) % _RECORDS_A_REPORT * rows_a_record)

        for name, work in task.keys.items():
            shards = []
            for writer in (writer for (owner, _), writer in writers.items() if owner == name):
                shards.append(writer.finish())
                out.take(writer.file, f"{DONE}/{shards[-1].path}")
            out.write(rejects_path(work), "".join(rejects).encode())
            receipt = Receipt(shards, len(records) - len(rejects), notes, skipped_in_prepare, skipped[name])
            out.write(receipt_path(work), msgspec.json.encode(receipt))
