"""The subcommands of `cipr-data` that read a built dataset."""

import itertools
from pathlib import Path

import click

from ...core.errors import CiprError
from ...core.notations import NOTATIONS
from ...support.commands import PATH, Command, json_option, option, print_result
from ...support.console import counted
from ...support.storage import is_url

_ROWS_SHOWN = 40

_folder_argument = click.argument("folder", metavar="DIR")
_perturbation_option = option("--perturbation", metavar="NAME", help="The one to read. Default: the first.")
_split_option = option("--split", metavar="NAME", help="The split to read. Default: all, in order.")


@click.command(cls=Command)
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

    from ..store import Dataset
    from .show import pair_table

    dataset = Dataset(folder)
    name = perturbation or next(iter(dataset.info.configs))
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


@click.command(cls=Command)
@_folder_argument
@json_option
def validate(folder: str, as_json: bool) -> None:
    """Check hashes, counts, schemas and every row's alignment."""
    from ..store import Dataset
    from .validation import find_faults

    dataset = Dataset(folder)
    faults, shards = find_faults(dataset), dataset.info.shards
    rows = sum(shard.rows for shard in shards)
    if as_json or not faults:
        found = {"valid": not faults, "rows": rows, "shards": len(shards), "faults": dict(faults)}
        amount = f"{counted(rows, 'row')} in {counted(len(shards), 'shard')}"
        print_result(found, as_json, f"{dataset} is valid: {amount}.")
    faults.refuse(dataset)


@click.command(cls=Command)
@_folder_argument
@click.argument("sql")
@option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"Only the first N rows. Default: {_ROWS_SHOWN}, or all with --json.",
)
@json_option
def query(folder: str, sql: str, limit: int | None, as_json: bool) -> None:
    """Run DuckDB SQL on the dataset in DIR.

    Each perturbation is a view with a `split` column, and `rejects` is one too. --json prints JSON Lines.
    """
    from ..store import Dataset
    from .sql import add_views, as_table, database, json_lines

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


@click.command(cls=Command)
@_folder_argument
@option("--out", type=PATH, metavar="FILE", help="Where to write the page. Default: DIR/report.html.")
@_perturbation_option
@option("--against", multiple=True, metavar="DIR", help="Look for overlap with this dataset. Repeatable.")
@json_option
def report(
    folder: str, out: Path | None, perturbation: str | None, against: tuple[str, ...], as_json: bool
) -> None:
    """Write a page of counts, leaks, overlap and sample pairs."""
    from ...support.storage import write_atomic
    from ..store import Dataset
    from .report import is_report, report_page
    from .survey import survey

    dataset, out = Dataset(folder), out or Path("" if is_url(folder) else folder, "report.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise CiprError(f"--out should name an .html file, not {out}")
    if out.exists() and not is_report(out.read_bytes()):
        raise CiprError(f"{out} is not a dataset's report: remove it, or choose another name with --out")
    found = survey(dataset, perturbation or next(iter(dataset.info.configs)), list(map(Dataset, against)))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(out, report_page(dataset, found).encode())
    print_result(found, as_json, f"Wrote {out}")


@click.command(cls=Command)
@_folder_argument
@option(
    "--to",
    "target",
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
    target: str,
    out: Path | None,
    side: str,
    perturbation: str | None,
    split: str | None,
    notation: str | None,
    train_on_history: bool,
    as_json: bool,
) -> None:
    """Write the samples in another tool's format."""
    from ..export import Selection, export, make_target
    from ..store import Dataset

    dataset = Dataset(folder)
    name = perturbation or next(iter(dataset.info.configs))
    selection = Selection(name, [split] if split else list(dataset.config(name).rows), side)
    writer = make_target(target, notation, train_on_history)
    outcome = export(dataset, selection, writer, out or _beside(folder, target))
    print_result(outcome, as_json)


def _beside(folder: str, suffix: str) -> Path:
    """For a URL, that is in the working folder."""
    path = Path(Path(folder).name if is_url(folder) else folder)
    return Path(f"{path.resolve() if path.name in ('', '..') else path}-{suffix}")


COMMANDS = [show, validate, query, report, export]
