"""`cipr-data publish`."""

import re
import tempfile
from pathlib import Path

import click

from ....core.errors import CiprError
from ....core.jsontext import Json
from ....support.commands import Command, json_option, option, print_result
from ....support.console import counted

_NAME = r"(?![^/]*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"(?:hf://datasets/)?({_NAME}/{_NAME})", re.ASCII)


@click.command(cls=Command)
@click.argument("folder", metavar="DIR")
@click.argument("repo")
@option("--public", is_flag=True, help="Let anyone read it. The scan for keys then covers personal data too.")
@option("--revision", metavar="BRANCH", help="The branch, made if it is new. Default: main.")
@option("--allow-sensitive", is_flag=True, help="Go on whatever that scan finds.")
@option(
    "--overwrite",
    is_flag=True,
    help="Replace another dataset, a whole one by a limited one, or an edited card.",
)
@option("--dry-run", is_flag=True, help="Check it, show the card and the files, and send nothing.")
@json_option
def publish(
    folder: str,
    repo: str,
    public: bool,
    revision: str | None,
    allow_sensitive: bool,
    overwrite: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Validate a dataset, and commit it to REPO (owner/name) on the Hugging Face Hub."""
    from huggingface_hub import get_token

    from ....support.hub import LOG_IN
    from ...inspect.validation import check_dataset
    from ...store import CARD, Dataset
    from .contents import write_descriptions
    from .scan import scan
    from .upload import upload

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
        scan(dataset, texts, public=public, allowed=allow_sensitive)
        files |= {path.name: path for path in texts}
        outcome: Json = {"repo": repo, "revision": revision or "main", "public": public, "hash": dataset.hash}
        outcome["files"] = {name: path.stat().st_size for name, path in files.items()}
        if dry_run:
            outcome["card"] = files[CARD].read_text(encoding="utf-8")
        else:
            title = f"Publish dataset {dataset.hash[:12]} with cipr-data"
            outcome["commit"] = upload(
                files, repo, revision, public=public, overwrite=overwrite, title=title
            )._asdict()
    print_result(outcome, as_json, _summary(outcome))


def _summary(outcome: Json) -> str:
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
