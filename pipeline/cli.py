"""The `cipr-data` command. Each subcommand imports what it needs, to keep `--help` quick."""

import heapq
import itertools
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from ..core.errors import CiprError
from ..core.notations import NOTATIONS
from ..support.commands import PATH, Command, Group, json_option, option, print_result, version_option
from ..support.console import counted
from ..support.storage import is_url, json_bytes, write_atomic

_POSITIVE = click.IntRange(min=1)
_PAIRS_SHOWN = 3
_ROWS_SHOWN = 40

_folder_argument = click.argument("folder", metavar="DIR")
_perturbation_option = option("--perturbation", metavar="NAME", help="The one to read. Default: the first.")
_split_option = option("--split", metavar="NAME", help="The split to read. Default: all, in order.")


@click.group(cls=Group)
@version_option
def main() -> None:
    """Turn tool-calling data into pairs of canonical and perturbed interfaces."""


@main.command(cls=Command)
@click.argument("manifest", type=PATH)
@option("--out", metavar="DIR", help="Where to write: a folder or URL. Default: the manifest's `output`.")
@option("--workers", type=_POSITIVE, metavar="N", help="Local processes to use. Default: one a core.")
@option("--engine", type=click.Choice(["local", "ray"]), default="local", help="What runs the work.")
@option("--address", metavar="HOST:PORT", help="The Ray cluster. Default: what ray.init finds or starts.")
@option("--limit", type=_POSITIVE, metavar="N", help="Only the first N records. Default: all.")
@option(
    "--reuse/--no-reuse",
    default=None,
    help="Keep what earlier builds finished. Default: on, but not what your own code made.",
)
@option(
    "--overwrite",
    is_flag=True,
    help="Replace another manifest's dataset, a whole one in spite of --limit, or an edited card.",
)
@option("--dry-run", is_flag=True, help="Show a few pairs and the expected counts, and keep nothing.")
@json_option
def build(
    manifest: Path, out: str | None, workers: int | None, dry_run: bool, as_json: bool, **options: Any
) -> None:
    """Build the dataset that MANIFEST describes."""
    from . import builder
    from .summary import summary

    if dry_run and not as_json:
        _dry_run(manifest, options["limit"])
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with tempfile.TemporaryDirectory() if dry_run else nullcontext(out) as folder:
        dataset = builder.build(manifest, folder, workers=workers or cores, **options)
    print_result(dataset.info, as_json, "\n".join(summary(dataset.info, f"Wrote {dataset}:")))


def _dry_run(manifest: Path, limit: int | None) -> None:
    from rich.console import Console

    from .builder import trial_build
    from .inspect.show import pair_table
    from .summary import summary

    with tempfile.TemporaryDirectory() as folder:
        dataset, scale = trial_build(manifest, Path(folder), limit)
        configs = list(dataset.info.configs.items())[:_PAIRS_SHOWN]
        each = _PAIRS_SHOWN // len(configs)
        for name, config in configs:
            rows = (row for row in dataset.rows(name, next(iter(config.rows))) if row["variant"] == 0)
            most_changed = heapq.nsmallest(each, rows, key=lambda row: len(row["skipped"]))
            for row in most_changed:
                Console().print(pair_table(row | {"id": f"{name} {row['id']}"}))
    print_result("\n".join(summary(dataset.info, "Would write:", scale)), as_json=False)


@main.command(cls=Command)
@click.argument("data", metavar="PATH")
@option("--out", type=PATH, default="manifest.yaml", metavar="FILE", help="Where to write the manifest.")
@json_option
def init(data: str, out: Path, as_json: bool) -> None:
    """Write a commented manifest for the conversations or the catalog of tools at PATH."""
    from .starter import write_starter

    write_starter(data, out)
    print_result({"manifest": str(out)}, as_json, f"Wrote {out}. Next: cipr-data build {out} --dry-run")


@main.command(cls=Command)
@json_option
def steps(as_json: bool) -> None:
    """List the steps that a manifest can name, with their options. In JSON, each option is a JSON Schema."""
    from .reference import step_lines, step_reference

    print_result(step_reference(), as_json, "\n".join(step_lines()))


@main.command(cls=Command)
def schema() -> None:
    """Print the JSON Schema of manifests, for an editor."""
    from .reference import manifest_schema

    click.echo(json_bytes(manifest_schema()), nl=False)


@main.command(cls=Command)
@click.argument("name")
@option(
    "--from",
    "origin",
    metavar="PLACE",
    help="A folder or URL, or for bfcl its wheel. Default: where its makers publish it.",
)
@json_option
def fetch(name: str, origin: str | None, as_json: bool) -> None:
    """Put public data (bfcl, rotbench, toolrl) in the cache, where manifests find it as cache://NAME."""
    from ..support.fetch import fetch

    folder = str(fetch(name, origin))
    print_result({"folder": folder}, as_json, folder)


@main.command(cls=Command)
@_folder_argument
@_perturbation_option
@_split_option
@option("--row", "number", type=click.IntRange(min=0), default=0, metavar="N", help="Skip N rows.")
@option("--id", "wanted", metavar="ID", help="Only rows with this id, sample_id or source_id.")
@json_option
def show(
    folder: str, perturbation: str | None, split: str | None, number: int, wanted: str | None, as_json: bool
) -> None:
    """Show one pair side by side, with twins and «changes» marked."""
    from rich.console import Console

    from .inspect.show import pair_table
    from .store import Dataset

    dataset = Dataset(folder)
    name = perturbation or dataset.info.first_config
    rows = (
        row for part in ([split] if split else dataset.config(name).rows) for row in dataset.rows(name, part)
    )
    matching = (
        row for row in rows if wanted is None or wanted in (row["id"], row["sample_id"], row["source_id"])
    )
    row = next(itertools.islice(matching, number, None), None)
    if row is None:
        raise CiprError(f"{folder} has no row {number}" + (f" with the id {wanted!r}" if wanted else ""))
    if as_json:
        print_result(row, as_json)
    else:
        Console().print(pair_table(row))


@main.command(cls=Command)
@_folder_argument
@json_option
def validate(folder: str, as_json: bool) -> None:
    """Check hashes, counts, schemas and every row's alignment."""
    from .inspect.validate import find_faults
    from .store import Dataset

    dataset = Dataset(folder)
    faults, shards = find_faults(dataset), dataset.info.shards
    rows = sum(shard.rows for shard in shards)
    if as_json or not faults:
        found = {"valid": not faults, "rows": rows, "shards": len(shards), "faults": dict(faults)}
        amount = f"{counted(rows, 'row')} in {counted(len(shards), 'shard')}"
        print_result(found, as_json, f"{dataset} is valid: {amount}.")
    faults.refuse(dataset)


@main.command(cls=Command)
@_folder_argument
@click.argument("sql")
@option(
    "--limit",
    type=_POSITIVE,
    metavar="N",
    help=f"Only the first N rows. Default: {_ROWS_SHOWN}, or all with --json.",
)
@json_option
def query(folder: str, sql: str, limit: int | None, as_json: bool) -> None:
    """Run DuckDB SQL on the dataset in DIR.

    Each perturbation is a view with a `split` column, and `rejects` is one too. --json prints JSON Lines.
    """
    from .inspect.query import add_views, as_table, database, json_lines
    from .store import Dataset

    dataset = Dataset(folder)
    with database() as connection:
        add_views(connection, dataset)
        if (result := connection.sql(sql)) is None:  # a statement such as COPY
            return
        if as_json:
            for text in json_lines(result.limit(limit) if limit else result):
                click.echo(text)
        else:
            print_result(as_table(result, limit or _ROWS_SHOWN), as_json)


@main.command(cls=Command)
@_folder_argument
@option("--out", type=PATH, metavar="FILE", help="Where to write the page. Default: DIR/report.html.")
@_perturbation_option
@option("--against", multiple=True, metavar="DIR", help="Look for overlap with this dataset. Repeatable.")
@json_option
def report(
    folder: str, out: Path | None, perturbation: str | None, against: tuple[str, ...], as_json: bool
) -> None:
    """Write a page of counts, leaks, overlap and sample pairs."""
    from .inspect.report import is_report, profile, report_page
    from .store import Dataset

    dataset, out = Dataset(folder), out or Path("" if is_url(folder) else folder, "report.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise CiprError(f"--out should name an .html file, not {out}")
    if out.exists() and not is_report(out.read_bytes()):
        raise CiprError(f"{out} is not a dataset's report: remove it, or choose another name with --out")
    found = profile(dataset, perturbation or dataset.info.first_config, list(map(Dataset, against)))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(out, report_page(dataset, found).encode())
    print_result(found, as_json, f"Wrote {out}")


@main.command(cls=Command)
@_folder_argument
@option(
    "--to",
    type=click.Choice(["bfcl", "openai", "sharegpt", "trl", "verl"]),
    required=True,
    help="The format.",
)
@option("--out", type=PATH, metavar="DIR", help="Where to write: a new or empty folder. Default: DIR-FORMAT.")
@option(
    "--side",
    type=click.Choice(["both", "canonical", "perturbed"]),
    default="both",
    help="The side of each pair to write.",
)
@_perturbation_option
@_split_option
@option(
    "--notation", type=click.Choice(sorted(NOTATIONS)), help="verl: how calls are written. Default: hermes."
)
@option(
    "--train-on-history",
    is_flag=True,
    help="trl, sharegpt: also write samples that have turns with `weight: 0`, which are then trained on.",
)
@json_option
def export(
    folder: str,
    to: str,
    out: Path | None,
    notation: str | None,
    train_on_history: bool,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Write the samples in another tool's format."""
    from .export.run import export, make_exporter
    from .store import Dataset

    exporter = make_exporter(to, notation, train_on_history)
    print_result(export(Dataset(folder), exporter, out or _beside(folder, to), **chosen), as_json)


def _beside(folder: str, suffix: str) -> Path:
    """For a URL, that is in the working folder."""
    path = Path(Path(folder).name if is_url(folder) else folder)
    return Path(f"{path.resolve() if path.name in ('', '..') else path}-{suffix}")


@main.command(cls=Command)
@_folder_argument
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
def publish(as_json: bool, **options: Any) -> None:
    """Validate a dataset, and commit it to REPO (owner/name) on the Hugging Face Hub."""
    from .export import hub

    outcome = hub.publish(**options)
    print_result(outcome, as_json, hub.summary(outcome))
