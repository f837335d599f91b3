"""Replacing the dataset on a branch of the Hub: in one commit, and touching only files of our own."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from ....core.errors import CiprError
from ....support.hub import Branch, Commit, hub_errors, is_written
from ....support.storage import sha256
from ...store import CARD, INDEX, REJECTS, BuildInfo, Dataset


def upload(
    files: Mapping[str, Path], repo: str, revision: str | None, *, public: bool, overwrite: bool, title: str
) -> Commit:
    with hub_errors(f"cannot publish to {repo}"):
        branch = Branch(repo, "dataset", revision, public=public)
        replaced = _our_shards(branch, None if overwrite else Dataset(files[INDEX].parent).info)
    with hub_errors(f"the upload to {repo} did not finish, and can be run again"):
        return branch.commit(files, replaced, title)


def _our_shards(branch: Branch, new: BuildInfo | None) -> set[str]:
    """The files that the last upload listed. Any other file is someone else's, whatever its name."""
    with tempfile.TemporaryDirectory() as folder:
        branch.download((INDEX, CARD), Path(folder))
        if INDEX not in branch.files:
            _check_unused(branch, Path(folder, CARD))
            return set()
        try:
            old = Dataset(folder).info
        except CiprError as error:
            cause = str(error).replace(folder, branch.repo)
            raise CiprError(f"nothing was sent, since it would replace this file: {cause}") from None
        if new and (loss := _loss(old, new, Path(folder, CARD))):
            raise CiprError(f"nothing was sent, since {branch.repo} {loss}: pass --overwrite to replace it")
    return {shard.path for shard in old.shards}


def _loss(old: BuildInfo, new: BuildInfo, card: Path) -> str | None:
    """What the upload would cost, beyond an earlier build of the same data."""

    def inputs(info: BuildInfo) -> set[str]:
        return {mark for file in info.inputs for mark in (file.source, file.sha256) if mark}

    if inputs(old).isdisjoint(inputs(new)):
        return "holds a dataset that was built from other files"
    if new.limit and not old.limit:
        return "holds a whole dataset, and this one was built with --limit"
    if old.card and card.is_file() and sha256(card) != old.card:
        return f"has a {CARD} that was edited there"
    return None


def _check_unused(branch: Branch, card: Path) -> None:
    """A mistyped name must not cost another dataset its card."""
    if is_written(card) or REJECTS in branch.files:
        raise CiprError(
            f"nothing was sent, since {branch.repo} has a {CARD if is_written(card) else REJECTS} that cipr "
            "did not write: remove it there, or choose another name"
        )
