"""The files of an upload: the shards as they are, and scrubbed copies of the rest."""

import itertools
from pathlib import Path

import msgspec

from ....core.errors import CiprError
from ....core.jsontext import Json, dumps, expect, loads
from ....support.console import counted, logger
from ....support.storage import sha256, write_json
from ...card import dataset_card
from ...store import CARD, FORMAT_VERSION, INDEX, REJECTS, Dataset
from .scrubbing import Scrubber

_EXAMPLE_AMONG = 200


def write_descriptions(dataset: Dataset, folder: Path, repo: str, revision: str | None) -> list[Path]:
    """Write the card, `build.json` and the rejects into `folder`, as they are to be uploaded."""
    scrubber = Scrubber()
    info = scrubber.info(dataset.info)
    with (dataset.folder / REJECTS).open("rb") as lines, (folder / REJECTS).open("wb") as copy:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                reject = expect(loads(line), dict, "a reject")
            except CiprError as error:
                raise CiprError(f"{dataset.folder / REJECTS}, line {number}: {error}") from None
            copy.write(f"{dumps(scrubber.reject(reject))}\n".encode())
    card = dataset_card(dataset.info, example=_example(dataset), repo=repo, revision=revision)
    (folder / CARD).write_text(card, encoding="utf-8", newline="\n")
    write_json(
        folder / INDEX,
        msgspec.structs.replace(info, format_version=FORMAT_VERSION, card=sha256(folder / CARD)),
    )
    if (
        dataset.info.card
        and (local := dataset.folder / CARD).is_file()
        and sha256(local) != dataset.info.card
    ):
        logger.warning(f"your edits to {dataset}/{CARD} are not uploaded: the Hub's card is written afresh")
    if scrubber.folders or scrubber.removed:
        logger.info(
            f"Left {counted(len(scrubber.folders), 'folder name')} and "
            f"{counted(scrubber.removed, 'sensitive value')} out of {CARD}, {INDEX} and {REJECTS}."
        )
    return [folder / name for name in (CARD, INDEX, REJECTS)]


def _example(dataset: Dataset) -> Json | None:
    """A short row with a call, from the first config's first split."""
    name, config = next(iter(dataset.info.configs.items()))
    rows = itertools.islice(dataset.rows(name, next(iter(config.rows))), _EXAMPLE_AMONG)

    def rank(row: Json) -> tuple[bool, int]:
        return '"tool_calls"' not in row["messages"], len(row["messages"]) + len(row["perturbed_tools"])

    return min(rows, key=rank, default=None)
