"""The `cipr-data` command. Each subcommand imports what it needs, to keep `--help` quick."""

import heapq
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

import click

from ..support.commands import PATH, Command, Group, json_option, option, print_result, version_option
from ..support.storage import json_bytes
from .export.publishing.command import publish
from .inspect.commands import COMMANDS

_POSITIVE = click.IntRange(min=1)
_PAIRS_SHOWN = 3


@click.group(cls=Group, commands=[*COMMANDS, publish])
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
    manifest: Path,
    out: str | None,
    workers: int | None,
    engine: str,
    address: str | None,
    limit: int | None,
    reuse: bool | None,
    overwrite: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Build the dataset that MANIFEST describes."""
    from . import builder
    from .summary import summary

    if dry_run and not as_json:
        _dry_run(manifest, limit)
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with tempfile.TemporaryDirectory() if dry_run else nullcontext(out) as folder:
        dataset = builder.build(
            manifest,
            folder,
            workers=workers or cores,
            limit=limit,
            engine=engine,
            address=address,
            reuse=reuse,
            overwrite=overwrite,
        )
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
    help="For bfcl, its wheel. For toolrl, a folder or URL. Default: where its makers publish it.",
)
@json_option
def fetch(name: str, origin: str | None, as_json: bool) -> None:
    """Put public data (bfcl, toolrl) in the cache, where manifests find it as cache://NAME."""
    from .readers.fetch import fetch

    folder = str(fetch(name, origin))
    print_result({"folder": folder}, as_json, folder)
