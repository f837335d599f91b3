"""Choosing the pairs of a run, and the order in which it visits them."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ..core.errors import CiprError
from ..core.pairs import Pair
from ..pipeline.store import Dataset
from ..support.console import counted, progress
from .encoding import Encoder, trained_turns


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


class Pairs:
    """The pairs of one split. They stay in Arrow form until they are visited."""

    def __init__(self, dataset: Dataset, perturbations: Sequence[str], split: str) -> None:
        self._table = pa.concat_tables(dataset.table(name, split) for name in perturbations)
        self._rows = list(range(len(self._table)))
        self.survey = Survey()

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Pair]:
        return map(self._pair, self._rows)

    def reasoning(self) -> Counter[bool]:
        """How many reference turns have reasoning, and how many have none."""
        sides = (pair.canonical for pair in self)
        return Counter(
            bool(side.messages[index].reasoning) for side in sides for index in trained_turns(side)
        )

    def keep_usable(self, encoder: Encoder, max_length: int | None, most: int | None = None) -> None:
        """Drop whole the pairs that are too long or that the template refuses.

        Both sides count whatever the method, and the draw of `most` ignores the seed, so that runs are
        compared on the same pairs.
        """
        kept: list[int] = []
        if most is not None:
            random.Random(0).shuffle(self._rows)
        with progress("Measuring", min(len(self), most or len(self))) as advance:
            for row in self._rows:
                if len(kept) == most:
                    break
                advance()
                if self._measure(row, encoder, max_length):
                    kept.append(row)
        self._rows = kept

    def _measure(self, row: int, encoder: Encoder, max_length: int | None) -> bool:
        survey, pair = self.survey, self._pair(row)
        try:
            canonical = encoder.encode(pair.canonical, decisions=False)
            turns = canonical + encoder.encode(pair.perturbed, decisions=False)
            length = max((len(turn.prompt) + len(turn.completion) for turn in turns), default=0)
            if max_length and length > max_length:
                raise CiprError(f"longer than {max_length:,} tokens")
        except CiprError as error:
            survey.dropped[str(error)] += 1
            survey.examples.setdefault(str(error), self._table["id"][row].as_py())
            return False
        if not turns:
            survey.graded_only += 1
            return False
        survey.lengths.append(length)
        survey.trained_tokens.append(sum(turn.targets for turn in turns))
        survey.turns_with_hidden_text += sum(not turn.is_whole for turn in canonical)
        return True

    def steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(len(self._variants()) / batch_size)

    def batches(self, batch_size: int, seed: int) -> Iterator[list[Pair]]:
        """Without end. An epoch visits each sample once, and the next epoch takes its next variant."""
        rng, samples = random.Random(seed), self._variants()
        for rows in samples:
            rng.shuffle(rows)
        for epoch in itertools.count():
            rng.shuffle(samples)
            for start in range(0, len(samples), batch_size):
                yield [self._pair(rows[epoch % len(rows)]) for rows in samples[start : start + batch_size]]

    def _variants(self) -> list[list[int]]:
        sample_ids = self._table["sample_id"].to_pylist()
        variants: dict[str, list[int]] = {}
        for row in self._rows:
            variants.setdefault(sample_ids[row], []).append(row)
        return list(variants.values())

    def _pair(self, row: int) -> Pair:
        return Pair.from_row(self._table.slice(row, 1).to_pylist()[0])
