"""Replacing the dataset on a branch of the Hub: in one commit, and touching only files of our own."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError

from ...core.errors import CiprError
from ...support.files import sha256
from ...support.hub import explained
from ..store import CARD, INDEX, REJECTS, BuildInfo, Dataset

_KIND = "dataset"
_BLANK_CARD = re.compile(rb"\s*(---\r?\n(license: .*\n)?---\s*)?")  # as the Hub's form for a new one makes it


class Commit(NamedTuple):
    oid: str
    url: str
    is_new: bool  # false if the branch already held these files
    removed: list[str]


def upload(
    files: Mapping[str, Path], repo: str, revision: str | None, *, public: bool, overwrite: bool, title: str
) -> Commit:
    api = HfApi()
    with explained(f"cannot publish to {repo}"):
        api.create_repo(repo, repo_type=_KIND, private=not public, exist_ok=True)
        found = api.dataset_info(repo)
        _check_visibility(repo, is_public=not found.private, wanted=public)
        try:
            parent, is_new_branch = api.dataset_info(repo, revision=revision).sha, False
        except RevisionNotFoundError:
            parent, is_new_branch = found.sha, True
        new = None if overwrite else Dataset(files[INDEX].parent).info
        stale = sorted(_our_shards(api, repo, parent, new).difference(files))
        if revision and is_new_branch:
            api.create_branch(repo, repo_type=_KIND, branch=revision, revision=parent, exist_ok=True)

    with explained(f"the upload to {repo} did not finish, and can be run again"):
        commit = api.create_commit(
            repo,
            [*(CommitOperationAdd(*file) for file in files.items()), *map(CommitOperationDelete, stale)],
            commit_message=title,
            repo_type=_KIND,
            revision=revision,
            parent_commit=parent,  # what is stale was judged there
        )
        arrived = api.list_repo_files(repo, repo_type=_KIND, revision=commit.oid)
    if missing := files.keys() - arrived:
        raise CiprError(f"the Hub left {min(missing)} out of {repo}: mend its .gitignore, and publish again")
    return Commit(commit.oid, commit.commit_url, commit.oid != parent, stale)


def _check_visibility(repo: str, *, is_public: bool, wanted: bool) -> None:
    """It is never changed from here: the repository's history and its other files have not been scanned."""
    if is_public and not wanted:
        raise CiprError(f"{repo} is public, so nothing was sent: pass --public, or choose another name")
    if wanted and not is_public:
        raise CiprError(
            f"{repo} is private, so nothing was sent: leave out --public, or make it public in its settings, "
            "which also shows its earlier commits"
        )


def _our_shards(api: HfApi, repo: str, commit: str | None, new: BuildInfo | None) -> set[str]:
    """The files that the last upload listed. Any other file is someone else's, whatever its name."""
    present = set(api.list_repo_files(repo, repo_type=_KIND, revision=commit))
    with tempfile.TemporaryDirectory() as folder:
        for name in present & {INDEX, CARD}:
            api.hf_hub_download(repo, name, repo_type=_KIND, revision=commit, local_dir=folder)
        if INDEX not in present:
            _check_unused(repo, present, Path(folder, CARD))
            return set()
        try:
            old = Dataset(folder).info
        except CiprError as error:
            cause = str(error).replace(folder, repo)
            raise CiprError(f"nothing was sent, since it would replace this file: {cause}") from None
        if new and (loss := _loss(old, new, Path(folder, CARD))):
            raise CiprError(f"nothing was sent, since {repo} {loss}: pass --overwrite to replace it")
    return present & {shard.path for shard in old.shards}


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


def _check_unused(repo: str, present: set[str], card: Path) -> None:
    """A mistyped name must not cost another dataset its card."""
    is_written = CARD in present and not _BLANK_CARD.fullmatch(card.read_bytes())
    if is_written or REJECTS in present:
        raise CiprError(
            f"nothing was sent, since {repo} has a {CARD if is_written else REJECTS} that cipr did not "
            "write: remove it there, or choose another name"
        )
