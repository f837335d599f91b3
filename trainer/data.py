"""Choosing the pairs of a run, and the order in which it visits them."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from ..core.errors import CiprError
from ..core.pairs import Pair
from ..pipeline.store import Dataset
from ..support.console import counted, progress
from .encoding import Encoder, trained_turns
from .processes import Processes


@dataclass
class Survey:
    """What became of a split's pairs, and the sizes in tokens of those kept."""

    dropped: Counter[str] = field(default_factory=Counter)  # by cause
    examples: dict[str, str] = field(default_factory=dict)  # a row's id for each cause
    graded_only: int = 0  # accept any call, and so have nothing to teach
    turns_with_hidden_text: int = 0
    lengths: list[int] = field(default_factory=list)  # of each pair's longest turn, prompt included
    trained_tokens: list[int] = field(default_factory=list)

    @property
    def pairs(self) -> int:
        return len(self.lengths) + self.dropped.total() + self.graded_only

    def __str__(self) -> str:
        parts = [f"{len(self.lengths):,} of {counted(self.pairs, 'pair')}"]
        parts += [
            f"{n:,} dropped, such as {self.examples[why]}: {why}" for why, n in self.dropped.most_common()
        ]
        if self.graded_only:
            parts.append(f"{self.graded_only:,} with nothing to learn, as any call is right")
        return "; ".join(parts)


class Size(NamedTuple):
    longest_turn: int
    trained_tokens: int
    turns_with_hidden_text: int


Measure = Callable[[Pair], Size | str]  # or why the pair cannot be used


def size_of(pair: Pair, encoder: Encoder, max_length: int | None, prompts_only: bool) -> Size | str:
    """Both sides count whatever the method, so that runs are compared on the same pairs."""
    try:
        canonical = encoder.encode(pair.canonical, decisions=False)
        turns = canonical + encoder.encode(pair.perturbed, decisions=False)
    except CiprError as error:
        return str(error)
    length = max((len(t.prompt) + (0 if prompts_only else len(t.completion)) for t in turns), default=0)
    if max_length and length > max_length:
        return f"longer than {max_length:,} tokens"
    hidden = 0 if prompts_only else sum(not turn.is_whole for turn in canonical)
    return Size(length, sum(turn.targets for turn in turns), hidden)


class Pairs:
    """The pairs of one split. They stay on disk, memory-mapped, until they are visited."""

    def __init__(self, dataset: Dataset, perturbations: Sequence[str], split: str) -> None:
        self._table = pa.concat_tables(dataset.mapped(name, split) for name in perturbations)
        self._rows = list(range(len(self._table)))
        self.survey = Survey()

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Pair]:
        return map(self._pair, self._rows)

    def reasoning(self, processes: Processes) -> Counter[bool]:
        """How many reference turns have reasoning, and how many have none."""
        sides = (self._pair(row).canonical for row in processes.share(self._rows))
        own = Counter(bool(side.messages[index].reasoning) for side in sides for index in trained_turns(side))
        return sum(processes.gather(own), Counter[bool]())

    def keep_usable(self, measure: Measure, processes: Processes) -> None:
        """Drop whole the pairs that are too long or that the template refuses."""
        own, sizes = processes.share(self._rows), {}
        with progress("Measuring", len(own)) as advance:
            for row in own:
                sizes[row] = measure(self._pair(row))
                advance()
        sizes = dict(itertools.chain(*(each.items() for each in processes.gather(sizes))))
        self._rows = [row for row in self._rows if self._is_kept(row, sizes[row])]

    def keep_some(self, measure: Measure, most: int) -> None:
        """The draw ignores the seed, so that runs are compared on the same pairs."""
        random.Random(0).shuffle(self._rows)
        usable = (row for row in self._rows if self._is_kept(row, measure(self._pair(row))))
        self._rows = list(itertools.islice(usable, most))

    def _is_kept(self, row: int, size: Size | str) -> bool:
        survey = self.survey
        if isinstance(size, str):
            survey.dropped[size] += 1
            survey.examples.setdefault(size, self._table["id"][row].as_py())
            return False
        if not size.longest_turn:
            survey.graded_only += 1
            return False
        survey.lengths.append(size.longest_turn)
        survey.trained_tokens.append(size.trained_tokens)
        survey.turns_with_hidden_text += size.turns_with_hidden_text
        return True

    def steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(len(self._variants()) / batch_size)

    def batches(self, batch_size: int, seed: int, skip: int = 0) -> Iterator[list[Pair]]:
        """Without end. An epoch visits each sample once, and the next epoch takes its next variant."""
        for rows in itertools.islice(self._order(batch_size, seed), skip, None):
            yield list(map(self._pair, rows))

    def _order(self, batch_size: int, seed: int) -> Iterator[list[int]]:
        rng, samples = random.Random(seed), self._variants()
        for rows in samples:
            rng.shuffle(rows)
        for epoch in itertools.count():
            rng.shuffle(samples)
            for start in range(0, len(samples), batch_size):
                yield [rows[epoch % len(rows)] for rows in samples[start : start + batch_size]]

    def _variants(self) -> list[list[int]]:
        sample_ids = self._table["sample_id"].to_pylist()
        variants: dict[str, list[int]] = {}
        for row in self._rows:
            variants.setdefault(sample_ids[row], []).append(row)
        return list(variants.values())

    def _pair(self, row: int) -> Pair:
        return Pair.from_row(self._table.slice(row, 1).to_pylist()[0])
