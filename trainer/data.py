"""Choosing the pairs of a run, and the order in which it visits them."""

import copy
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ..core.jsontext import Json
from ..core.pairs import Pair
from ..pipeline.store import Dataset
from ..support.console import counted, progress
from .encoding import trained_turns
from .lengths import Size, only_turns
from .processes import Processes


@dataclass
class Survey:
    """What became of a split's pairs, and the sizes in tokens of those kept."""

    dropped: Counter[str] = field(default_factory=Counter)  # by cause
    examples: dict[str, str] = field(default_factory=dict)  # a row's id for each cause
    graded_only: int = 0  # accept any call, and so have nothing to teach
    long_turns: int = 0  # left out of pairs that keep their other turns
    turns_with_hidden_text: int = 0
    calls: int = 0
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
        if self.long_turns:
            parts.append(f"{counted(self.long_turns, 'turn')} of those pairs left out as too long")
        if self.graded_only:
            parts.append(f"{self.graded_only:,} with nothing to learn, as any call is right")
        return "; ".join(parts)


Measure = Callable[[Pair], Size | str]  # or why the pair cannot be used


class Pairs:
    """The pairs of one split. They stay on disk, memory-mapped, until they are visited."""

    def __init__(self, dataset: Dataset, perturbations: Sequence[str], split: str) -> None:
        self._table = pa.concat_tables(dataset.mapped(name, split) for name in perturbations)
        self._rows = list(range(len(self._table)))
        self._fitting: dict[int, list[int]] = {}  # the turns of each row that has lost some
        self.survey = Survey()

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Pair]:
        return map(self._pair, self._rows)

    @property
    def samples(self) -> int:
        return len(self._variants())

    def set_aside(self, count: int) -> "Pairs":
        """Take that many samples out, with all their variants. Every run takes the same."""
        samples = self._variants()
        taken = {row for rows in random.Random(0).sample(samples, min(count, len(samples))) for row in rows}
        aside = copy.copy(self)
        aside._rows, aside.survey = sorted(taken), Survey()
        self._rows = [row for row in self._rows if row not in taken]
        return aside

    def reasoning(self, processes: Processes) -> Counter[bool]:
        """How many reference turns have reasoning, and how many have none."""
        sides = (self._pair(row).canonical for row in processes.share(self._rows))
        own = Counter(bool(side.messages[index].reasoning) for side in sides for index in trained_turns(side))
        return sum(processes.gather(own), Counter[bool]())

    def keep_usable(self, measure: Measure, processes: Processes) -> None:
        """Leave out the turns that are too long, and the pairs that the template refuses."""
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
        if size.long_turns:
            self._fitting[row] = size.fitting
        survey.long_turns += size.long_turns
        survey.calls += size.calls
        survey.lengths.append(size.longest_turn)
        survey.trained_tokens.append(size.trained_tokens)
        survey.turns_with_hidden_text += size.turns_with_hidden_text
        return True

    def batches(self, batch_size: int, seed: int, skip: int = 0) -> Iterator[list[Pair]]:
        """Without end. An epoch visits each sample once, and the next epoch takes its next variant."""
        for rows in itertools.islice(self._order(batch_size, seed), skip, None):
            yield list(map(self._pair, rows))

    def visited(self, batch_size: int, seed: int, steps: int) -> Iterator[Json]:
        """A row of each sample that so many batches hold."""
        batches = itertools.islice(self._order(batch_size, seed), steps)
        return map(self._row, itertools.islice(itertools.chain.from_iterable(batches), self.samples))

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

    def _row(self, row: int) -> Json:
        (found,) = self._table.slice(row, 1).to_pylist()
        return dict(found)

    def _pair(self, row: int) -> Pair:
        pair = Pair.from_row(self._row(row))
        if turns := self._fitting.get(row):
            return Pair(only_turns(pair.canonical, turns), only_turns(pair.perturbed, turns))
        return pair
