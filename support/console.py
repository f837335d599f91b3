"""Talking to the user: results go to standard output, everything else to standard error."""

import contextlib
import datetime
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator

from .urls import without_credentials

Advance = Callable[..., None]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PLAIN_PROGRESS_SECONDS = 10
_SILENCED = threading.Event()


def printable(text: str) -> str:
    """Data must not be able to drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def silence() -> None:
    """Of several processes, only one reports progress."""
    _SILENCED.set()


def inform(message: str) -> None:
    if not _SILENCED.is_set():
        print(printable(without_credentials(message)), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    inform(f"Warning: {message}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str = "") -> Iterator[Advance]:
    """Yields `advance(amount=1, status="")`. It draws a bar on a terminal, and prints lines elsewhere.

    With a `unit`, the status is the pace.
    """
    done, started = 0, time.monotonic()

    with (_bar if sys.stderr.isatty() and not _SILENCED.is_set() else _lines)(title, total) as show:

        def advance(amount: int = 1, status: str = "") -> None:
            nonlocal done
            done += amount
            pace = done / max(time.monotonic() - started, 1e-9)
            left = datetime.timedelta(seconds=round(max(0, total - done) / pace)) if total and pace else None
            show(done, f"{pace:,.0f} {unit}/s" if unit else status, left)

        yield advance


@contextlib.contextmanager
def _bar(title: str, total: int | None) -> Iterator[Advance]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(title),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, status, _: bar.update(task, completed=done, description=status)


@contextlib.contextmanager
def _lines(title: str, total: int | None) -> Iterator[Advance]:
    printed = time.monotonic()

    def show(done: int, status: str, left: datetime.timedelta | None) -> None:
        nonlocal printed
        if time.monotonic() - printed >= _PLAIN_PROGRESS_SECONDS:
            printed = time.monotonic()
            count = f"{title} {done:,}" + (f"/{total:,}" if total else "")
            inform(", ".join(filter(None, (count, status, "" if left is None else f"{left} left"))))

    yield show
