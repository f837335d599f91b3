"""What all commands have in common: the form of their help, their results and their errors."""

import contextlib
import functools
import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ..core.errors import CiprError
from ..core.jsontext import dumps
from .console import printable
from .urls import without_credentials

PATH = click.Path(path_type=Path)


class Command(click.Command):
    """Takes `-h`, and reports a user's mistake as one message, with no traceback."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):  # data may be in any script, whatever the locale says
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        return super().main(*arguments, **options)

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        options["help_option_names"] = ["-h", "--help"]
        with _one_message():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_message():
            return super().invoke(ctx)


class Group(Command, click.Group):
    """A command with subcommands."""


class Option(click.Option):
    """Its help ends with `Required.` or `Default: X.`, the form in which a default can be told in words."""

    def __init__(self, names: Sequence[str], *, help: str, **options: Any) -> None:
        note = default_note(options.get("default"), options.get("required", False))
        super().__init__(names, help=help + note, **options)

    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        return {}  # click's own notes, in brackets


option = functools.partial(click.option, cls=Option)
json_option = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
version_option = click.version_option(package_name="cipr-toolkit", message="%(package)s %(version)s")


def default_note(default: object, is_required: bool) -> str:
    if is_required:
        return " Required."
    if default is None or default is False or default == ():
        return ""
    return f" Default: {'on' if default is True else default}."


def print_result(result: object, as_json: bool, text: str | None = None) -> None:
    """People get the `text`, or else the result's own."""
    click.echo(dumps(result) if as_json else printable(str(result) if text is None else text))


@contextlib.contextmanager
def _one_message() -> Iterator[None]:
    """The exit status is 2 for a command line that does not parse, and 1 for any other mistake."""
    try:
        yield
    except (BrokenPipeError, click.exceptions.NoArgsIsHelpError):
        raise  # click ends quietly, or shows the help
    except click.UsageError as error:
        # Without a context, click leaves out its lines on usage.
        advice = f" (see `{error.ctx.command_path} --help`)" if error.ctx else ""
        cause = " ".join(error.format_message().split())
        raise click.UsageError(_shown(cause + advice)) from None
    except CiprError as error:
        raise click.ClickException(_shown(str(error))) from None
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise click.ClickException(_shown(cause)) from None


def _shown(message: str) -> str:
    return printable(without_credentials(message))
