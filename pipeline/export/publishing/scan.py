"""Looking through all that an upload holds for personal data and keys."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ....core.errors import CiprError
from ....core.jsontext import dumps
from ....support.console import counted, logger, progress
from ....transforms.sensitive import NOUNS, Found, Kind, Unescaped
from ...store import Dataset

_SHOWN = 5


def scan(dataset: Dataset, texts: Iterable[Path], *, public: bool, allowed: bool) -> None:
    """Refuse keys in the rows or the `texts`, and personal data in `public` ones, unless `allowed`."""
    kinds = NOUNS if public else ("key",)
    counts: Counter[Kind] = Counter()
    examples: dict[Kind, dict[str, str]] = {kind: {} for kind in NOUNS}
    for place, text in itertools.chain(_cells(dataset), *map(_lines, texts)):
        for found in Unescaped(text).find(kinds):
            counts[found.kind] += 1
            if len(examples[found.kind]) < _SHOWN:
                examples[found.kind].setdefault(_hint(found), place)

    stopping = []
    for kind, count in counts.items():
        listed = "".join(f"\n  {hint} in {place}" for hint, place in examples[kind].items())
        finding = f"a likely {NOUNS[kind]} in {counted(count, 'place')}, such as:{listed}"
        if not allowed:
            stopping.append(f"Found {finding}\n")
        else:
            logger.warning(f"found {finding}")
    if stopping:
        raise CiprError(
            f"nothing was sent, since this may not be fit to share.\n{''.join(stopping)}"
            "Build again with `prepare: [redact]`, or pass --allow-sensitive if these are harmless."
        )


def _cells(dataset: Dataset) -> Iterator[tuple[str, str]]:
    with progress("Scanning", sum(shard.rows for shard in dataset.info.shards)) as advance:
        for name, config in dataset.info.configs.items():
            for row in (row for split in config.rows for row in dataset.rows(name, split)):
                advance()
                for column, value in row.items():
                    yield (
                        f"{name}, row {row['id']}, {column}",
                        value if isinstance(value, str) else dumps(value),
                    )


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with path.open(encoding="utf-8") as file:
        yield from ((f"{path.name}, line {number}", line) for number, line in enumerate(file, 1))


def _hint(found: Found) -> str:
    """Enough to find it by: the message may end up in a public log."""
    start = found.value[: min(6, len(found.value.partition("@")[0]) // 3)]
    return f"{start}…@{found.value.partition('@')[2]}" if found.kind == "email" else f"{start}…"
