"""The build's speed beside a `datasets.map` script, and its time and memory as the input grows.

Run `cipr-data fetch bfcl` first, on an idle machine. Whole processes are timed, with two workers each.
`--work ratio --rows 20000` takes a few minutes.
"""

import contextlib
import gzip
import itertools
import json
import operator
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from cipr.core import Pair
from cipr.core.protocols.chat_completions import write_messages, write_tools
from cipr.pipeline import pairs
from cipr.support.tables import Table

CASES = {  # the container, the source's options, and the variants
    "JSON Lines": ("lines", {}, 1),
    "one JSON array": ("array", {}, 1),
    "gzip": ("gzip", {}, 1),
    "dedupe": ("lines", {"dedupe": True}, 1),
    "variants: 15": ("lines", {}, 15),
}
# The script's perturbation, which is far less work than the default one.
AS_THE_SCRIPT = {
    "canonicalize": {"arguments": True},
    "perturbations": {
        "twins": [
            {"add_twins": {"max": None, "swap_rate": 0, "balanced": False}},
            *("relabel", "shuffle_tools", "shuffle_arguments"),
        ]
    },
}


class Run(NamedTuple):
    seconds: float
    main_bytes: int  # peak resident memory
    worker_bytes: int


def chat_records(source: str) -> list[dict]:
    """A source's samples as OpenAI chat records, the one format that the script reads."""
    records = []
    for row in pairs(source, steps=[], canonicalize=False).to_pylist():
        sample = Pair.from_row(row).canonical
        if sample.answers and sample.answers.expect != "calls":
            continue  # a benchmark's item that has no reference
        messages = write_messages(sample.messages)
        for call in (call for turn in messages for call in turn.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        records.append({"id": row["sample_id"], "messages": messages, "tools": write_tools(sample.tools)})
    return records


def lines(records: list[dict], count: int, new_schemas: bool) -> Iterator[str]:
    """The records over and over. Each time a tool has a new description, and if asked a new schema."""
    for number, record in zip(range(count), itertools.cycle(records)):
        tools = []
        for function in (dict(tool["function"]) for tool in record["tools"]):
            function["description"] += f" Edition {number}."
            if new_schemas:
                function["parameters"] = function["parameters"] | {"description": f"Edition {number}."}
            tools.append({"type": "function", "function": function})
        yield json.dumps({"id": f"r{number}", "messages": record["messages"], "tools": tools})


def write_input(path: Path, rows: Iterator[str], container: str) -> None:
    with gzip.open(path, "wt", compresslevel=1) if container == "gzip" else path.open("w") as file:
        for number, row in enumerate(rows):
            file.write(("," if number else "[") + row if container == "array" else row + "\n")
        file.write("]" if container == "array" else "")


def build_command(folder: Path, options: dict, **manifest: object) -> list:
    (folder / "m.yaml").write_text(json.dumps({"sources": [{"path": "in"} | options], **manifest}))
    shutil.rmtree(folder / "out", ignore_errors=True)
    program = Path(sys.executable).with_name("cipr-data")
    return [program, "build", folder / "m.yaml", "--out", folder / "out", "--workers", "2"]


def timed(command: list) -> Run:
    started, peaks = time.perf_counter(), {}
    with tempfile.TemporaryFile() as log, psutil.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for each in (process, *process.children()):
                    peaks[each.pid] = max(peaks.get(each.pid, 0), each.memory_info().rss)
                process.wait(0.25)
        if process.returncode:
            log.seek(0)
            raise click.ClickException(log.read().decode())
    return Run(time.perf_counter() - started, peaks.pop(process.pid), max(peaks.values(), default=0))


def ratio(folder: Path, records: list[dict], real: list[dict], rows: int, repeats: int) -> Table:
    inputs = {
        "BFCL repeated: schemas recur": (rows, lines(records, rows, False)),
        "BFCL repeated: no schema recurs": (rows, lines(records, rows, True)),
        "Real data, once": (len(real), map(json.dumps, real)),
        "Start-up alone": (2, map(json.dumps, real[:2])),
    }
    script = [
        sys.executable,
        Path(__file__).with_name("map_script.py"),
        folder / "in",
        folder / "map.parquet",
    ]
    table = []
    for name, (count, texts) in inputs.items():
        write_input(folder / "in", texts, "lines")
        theirs, defaults, alike = [], [], []
        for _ in range(repeats):
            theirs.append(timed(script).seconds)
            defaults.append(timed(build_command(folder, {})).seconds)
            alike.append(timed(build_command(folder, {}, **AS_THE_SCRIPT)).seconds)
        table.append(
            {
                "Input": name,
                "rows": f"{count:,}",
                "script": f"{statistics.median(theirs):.1f} s",
                "cipr-data": f"{statistics.median(defaults):.1f} s",
                "ratio": times_as_fast(theirs, defaults),
                "with the script's twins": times_as_fast(theirs, alike),
            }
        )
    return Table.of(f"Median of {repeats}", table)


def times_as_fast(theirs: list[float], ours: list[float]) -> str:
    ratios = sorted(map(operator.truediv, theirs, ours))
    return f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def scaling(folder: Path, records: list[dict], rows: int) -> Table:
    table = []
    for (name, (container, options, variants)), size in itertools.product(CASES.items(), (rows, 10 * rows)):
        write_input(folder / "in", lines(records, size // variants, False), container)
        run = timed(build_command(folder, options, variants=variants))
        memory = {"main": megabytes(run.main_bytes), "largest worker": megabytes(run.worker_bytes)}
        table.append({"Input": name, "rows": f"{size:,}", "time": f"{run.seconds:.1f} s"} | memory)
    return Table.of("Time and peak memory", table)


def stopping(folder: Path, records: list[dict], rows: int) -> Table:
    write_input(folder / "in", lines(records, rows, False), "lines")
    whole, table = timed(build_command(folder, {})).seconds, []
    for share in (0.1, 0.5):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(build_command(folder, {}), start_new_session=True, **quiet) as process:
            time.sleep(whole * share)
            sent = time.perf_counter()
            os.killpg(process.pid, signal.SIGINT)
        table.append({"Ctrl-C at": f"{share:.0%}", "stops in": f"{time.perf_counter() - sent:.2f} s"})
    return Table.of("Stopping", table)


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


@click.command(help=__doc__)
@click.option("--rows", default=100_000, show_default=True, help="Scaling also builds ten times as many.")
@click.option("--repeats", default=3, show_default=True)
@click.option("--work", "works", type=click.Choice(["ratio", "scaling", "stopping"]), multiple=True)
@click.option("--real", multiple=True, help="A file or folder of real data, in any format.  [default: BFCL]")
def main(rows: int, repeats: int, works: tuple[str, ...], real: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, records = Path(temporary), chat_records("cache://bfcl")
        if "ratio" in works or not works:
            own = [record for source in real for record in chat_records(source)]
            click.echo(ratio(folder, records, own or records, rows, repeats))
        for work in (scaling, stopping):
            if work.__name__ in works or not works:
                click.echo(work(folder, records, rows))


if __name__ == "__main__":
    main()
