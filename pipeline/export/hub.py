"""Publishing a built dataset on the Hugging Face Hub.

The dataset is validated, its descriptions are scrubbed, and all of it is scanned for keys. It then replaces
the last upload at once, and touches only files of our own.
"""

import itertools
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from huggingface_hub import get_token

from ...core.errors import CiprError
from ...core.jsontext import Json, dumps, expect, loads
from ...support.console import counted, logger, progress
from ...support.hub import FILES_A_COMMIT, LOG_IN, Branch, Commit, hub_errors, is_written
from ...support.storage import read_versioned, sha256, write_json
from ...transforms.sensitive import NOUNS, Found, Kind, Unescaped
from ..card import dataset_card
from ..inspect.validate import check_dataset
from ..scrubbing import Scrubber
from ..store import CARD, FORMAT_VERSION, INDEX, REJECTS, SHARD_PATH, BuildInfo, Dataset

_NAME = r"(?![^/]*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"(?:hf://datasets/)?({_NAME}/{_NAME})", re.ASCII)
_EXAMPLE_AMONG = 200
_FINDINGS_SHOWN = 5
_PENDING, _PENDING_VERSION = ".cipr-upload.json", 1
_SHARDS_A_COMMIT = FILES_A_COMMIT - len((CARD, INDEX, REJECTS, _PENDING))


def publish(
    folder: str,
    repo: str,
    revision: str | None,
    *,
    public: bool,
    allow_sensitive: bool,
    overwrite: bool,
    dry_run: bool,
) -> Json:
    """Returns what was sent, or what would be."""
    if not (named := _REPO.fullmatch(repo)):
        raise CiprError(
            f"{repo!r} is not a name on the Hub: write owner/name, and give a branch as --revision"
        )
    if revision is not None and not re.fullmatch(r"\w[\w./-]*", revision):
        raise CiprError(f"--revision {revision!r}: use letters, digits and ._-/ for the name of a branch")
    repo, dataset = named[1], Dataset(folder)
    if not dry_run and not re.fullmatch("[!-~]+", get_token() or ""):
        raise CiprError(f"publishing needs a valid Hugging Face token that may write. {LOG_IN}.")
    files = {shard.path: dataset.file(shard) for shard in dataset.info.shards}
    check_dataset(dataset)

    with tempfile.TemporaryDirectory() as stage:
        texts = write_descriptions(dataset, Path(stage), repo, revision)
        _scan(_texts(dataset, texts), public=public, allowed=allow_sensitive)
        files |= {path.name: path for path in texts}
        outcome: Json = {"repo": repo, "revision": revision or "main", "public": public, "hash": dataset.hash}
        outcome["files"] = {name: path.stat().st_size for name, path in files.items()}
        if dry_run:
            return outcome | {"card": files[CARD].read_text(encoding="utf-8")}
        commit = _upload(files, repo, revision, public=public, overwrite=overwrite)
        return outcome | {"commit": commit._asdict()}


def summary(outcome: Json) -> str:
    sizes, commit = outcome["files"], outcome.get("commit")
    target = f"{outcome['repo']} ({'public' if outcome['public'] else 'private'}, {outcome['revision']})"
    amount = f"{counted(len(sizes), 'file')} of {sum(sizes.values()):,} bytes"
    if not commit:
        listed = "".join(f"\n{size:15,}  {name}" for name, size in sizes.items())
        return f"{outcome['card']}\nWould commit {amount} to {target}:{listed}"
    if not commit["is_new"]:
        return f"{target} already holds this dataset.\n{commit['url']}"
    removed = f", and removed {counted(len(commit['removed']), 'stale shard')}" if commit["removed"] else ""
    return f"Committed {amount} to {target}{removed}.\n{commit['url']}"


def write_descriptions(dataset: Dataset, folder: Path, repo: str, revision: str | None) -> list[Path]:
    """Write scrubbed copies of the card, `build.json` and the rejects. The shards are sent as they are."""
    scrubber = Scrubber()
    info = scrubber.info(dataset.info)
    with (folder / REJECTS).open("w", encoding="utf-8", newline="\n") as copy:
        copy.writelines(f"{dumps(scrubber.reject(reject))}\n" for reject in _rejects(dataset))
    card = dataset_card(dataset.info, example=_example(dataset), repo=repo, revision=revision)
    (folder / CARD).write_text(card, encoding="utf-8", newline="\n")
    info = msgspec.structs.replace(info, format_version=FORMAT_VERSION, card=sha256(folder / CARD))
    write_json(folder / INDEX, info)
    if _is_edited(dataset.folder / CARD, dataset.info):
        logger.warning(f"your edits to {dataset}/{CARD} are not uploaded: the Hub's card is written afresh")
    if scrubber.folders or scrubber.removed:
        logger.info(
            f"Left {counted(len(scrubber.folders), 'folder name')} and "
            f"{counted(scrubber.removed, 'sensitive value')} out of {CARD}, {INDEX} and {REJECTS}."
        )
    return [folder / name for name in (CARD, INDEX, REJECTS)]


def _rejects(dataset: Dataset) -> Iterator[Json]:
    with (dataset.folder / REJECTS).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if not line.isspace():
                    yield expect(loads(line), dict, "a reject")
            except CiprError as error:
                raise CiprError(f"{dataset.folder / REJECTS}, line {number}: {error}") from None


def _example(dataset: Dataset) -> Json | None:
    """A short row with a call, from the first config's first split."""
    name = dataset.info.first_config
    rows = itertools.islice(dataset.rows(name, next(iter(dataset.config(name).rows))), _EXAMPLE_AMONG)

    def rank(row: Json) -> tuple[bool, int]:
        return '"tool_calls"' not in row["messages"], len(row["messages"]) + len(row["perturbed_tools"])

    return min(rows, key=rank, default=None)


def _is_edited(card: Path, info: BuildInfo) -> bool:
    return bool(info.card) and card.is_file() and sha256(card) != info.card


def _texts(dataset: Dataset, files: Iterable[Path]) -> Iterator[tuple[str, str]]:
    """Each cell of the dataset and each line of the files, after its place."""
    with progress("Scanning", sum(shard.rows for shard in dataset.info.shards)) as advance:
        for name, config in dataset.info.configs.items():
            for row in (row for split in config.rows for row in dataset.rows(name, split)):
                advance()
                for column, value in row.items():
                    text = value if isinstance(value, str) else dumps(value)
                    yield f"{name}, row {row['id']}, {column}", text
    for path in files:
        with path.open(encoding="utf-8") as file:
            yield from ((f"{path.name}, line {number}", line) for number, line in enumerate(file, 1))


def _scan(texts: Iterable[tuple[str, str]], *, public: bool, allowed: bool) -> None:
    """Refuse keys, and personal data too in `public`, unless they are `allowed`."""
    counts: Counter[Kind] = Counter()
    examples: dict[Kind, dict[str, str]] = defaultdict(dict)
    for place, text in texts:
        for found in Unescaped(text).find(NOUNS if public else ("key",)):
            counts[found.kind] += 1
            if len(examples[found.kind]) < _FINDINGS_SHOWN:
                examples[found.kind].setdefault(_hint(found), place)

    findings = []
    for kind, count in counts.items():
        listed = "".join(f"\n  {hint} in {place}" for hint, place in examples[kind].items())
        findings.append(f"a likely {NOUNS[kind]} in {counted(count, 'place')}, such as:{listed}")
    if findings and not allowed:
        raise CiprError(
            "nothing was sent, since this may not be fit to share.\n"
            + "".join(f"Found {finding}\n" for finding in findings)
            + "Build again with `prepare: [redact]`, or pass --allow-sensitive if these are harmless."
        )
    for finding in findings:
        logger.warning(f"found {finding}")


def _hint(found: Found) -> str:
    """Enough to find it by: the message may end up in a public log."""
    start = found.value[: min(6, len(found.value.partition("@")[0]) // 3)]
    return f"{start}…@{found.value.partition('@')[2]}" if found.kind == "email" else f"{start}…"


class _Pending(msgspec.Struct, frozen=True, kw_only=True):
    """What is ours while `build.json` cannot say, in an upload of several commits."""

    format_version: int = _PENDING_VERSION
    shards: set[Annotated[str, msgspec.Meta(pattern=SHARD_PATH.pattern)]] = set()
    card: str | None = None  # its hash


def _upload(
    files: Mapping[str, Path], repo: str, revision: str | None, *, public: bool, overwrite: bool
) -> Commit:
    """New shards go in beside the old ones, one commit switches over, and then the old ones go."""
    stage = files[INDEX].parent
    new = Dataset(stage)
    with hub_errors(f"cannot publish to {repo}"), tempfile.TemporaryDirectory() as folder:
        branch = Branch(repo, "dataset", revision, public=public)
        old, pending = _published(branch, Path(folder))
        if old and not overwrite and (loss := _loss(old, new.info, Path(folder, CARD))):
            raise CiprError(f"nothing was sent, since {branch.repo} {loss}: pass --overwrite to replace it")
    branch.check_room([*files, _PENDING])
    # Any file that no upload has listed is someone else's, whatever its name.
    ours = pending.shards.union(shard.path for shard in (old.shards if old else ()))
    stale = sorted(branch.files.intersection(ours).difference(files))
    fresh = [shard.path for shard in new.info.shards if shard.path not in branch.files]
    name = f"dataset {new.hash[:12]} with cipr-data"

    with hub_errors(f"the upload to {repo} did not finish, and can be run again"):
        if len(fresh) + len(stale) >= _SHARDS_A_COMMIT and (fresh or not pending.shards.issuperset(stale)):
            write_json(
                stage / _PENDING, _Pending(shards={*ours, *fresh}, card=None if old else new.info.card)
            )
            # With no card, readers would take the shards so far for the whole dataset.
            first = {_PENDING: stage / _PENDING} | ({} if old else {CARD: files[CARD]})
            with progress("Uploading", len(fresh), "shards") as advance:
                for batch in _batches(fresh):
                    branch.commit(first | {path: files[path] for path in batch}, (), f"Prepare {name}")
                    first = {}
                    advance(len(batch))
        at_once, *later = _batches([*stale, _PENDING])
        commit = branch.commit(files, at_once, f"Publish {name}")
        for batch in later:
            branch.commit({}, batch, f"Remove the shards before {name}")
    return commit._replace(removed=stale)


def _batches(paths: list[str]) -> list[list[str]]:
    """At least one."""
    return [paths[start : start + _SHARDS_A_COMMIT] for start in range(0, len(paths) or 1, _SHARDS_A_COMMIT)]


def _published(branch: Branch, folder: Path) -> tuple[BuildInfo | None, _Pending]:
    """The last upload, with its card in `folder`. A mistyped name must not cost another dataset its card."""
    branch.download((INDEX, CARD, _PENDING), folder)
    pending, card = _Pending(), folder / CARD
    try:
        if _PENDING in branch.files:
            pending = read_versioned(folder / _PENDING, _Pending, _PENDING_VERSION)
        if INDEX in branch.files:
            return Dataset(folder).info, pending
    except CiprError as error:
        cause = str(error).replace(str(folder), branch.repo)
        raise CiprError(f"nothing was sent, since it would replace this file: {cause}") from None
    if (has_card := is_written(card) and sha256(card) != pending.card) or REJECTS in branch.files:
        raise CiprError(
            f"nothing was sent, since {branch.repo} has a {CARD if has_card else REJECTS} that cipr "
            "did not write: remove it there, or choose another name"
        )
    return None, pending


def _loss(old: BuildInfo, new: BuildInfo, card: Path) -> str | None:
    """What the upload would cost, beyond an earlier build of the same data."""

    def inputs(info: BuildInfo) -> set[str]:
        return {mark for file in info.inputs for mark in (file.source, file.sha256) if mark}

    if inputs(old).isdisjoint(inputs(new)):
        return "holds a dataset that was built from other files"
    if new.limit and not old.limit:
        return "holds a whole dataset, and this one was built with --limit"
    return f"has a {CARD} that was edited there" if _is_edited(card, old) else None
