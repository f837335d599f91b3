"""What all commands share: the form of their help, results and errors, and flags made from a struct."""

import contextlib
import functools
import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

import click
from msgspec import Meta, Struct, inspect, structs

from ..core.errors import CiprError
from ..core.jsontext import dumps
from .console import COMMAND_LINE, as_flag, printable, without_credentials

PATH = click.Path(path_type=Path)
S = TypeVar("S", bound=Struct)
Count = Annotated[int, Meta(ge=1)]

# By the last word of a field's name. A count is N, and any other X or NAME, by its type.
_METAVARS = {
    "body": "JSON",
    "data": "DIR",
    "dir": "DIR",
    "endpoint": "URL",
    "env": "VARIABLE",
    "host": "HOST",
    "hub": "REPO",
    "manifest": "FILE",
    "out": "DIR",
    "rename": "OLD=NEW",
    "requests": "FILE",
    "table": "FILE",
    "timeout": "SECONDS",
    "tools": "FILE",
    "upstream": "URL",
    "url": "URL",
}
_NUMBERS: dict[type, tuple[type, str]] = {inspect.IntType: (int, "N"), inspect.FloatType: (float, "X")}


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
    if default is None or default is False or default in ((), ""):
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


def about(text: str) -> Meta:
    """A field's line in `--help`. A default that is no plain value is told at its end: `Default: all.`"""
    return Meta(description=text)


def flags_for(settings: type[Struct], *left_out: str) -> list[click.Parameter]:
    """A flag for each field. None has a default of its own, or it would override a file's value."""
    struct = inspect.type_info(settings)
    assert isinstance(struct, inspect.StructType)
    return [_flag(field) for field in struct.fields if field.name not in left_out]


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value not in (None, ())}


def read_flags(kind: type[S], flags: Mapping[str, Any]) -> S:
    return _read(kind, given_flags(flags), COMMAND_LINE)


def validate_settings(kind: type[S], settings: S) -> S:
    """Constructing a struct checks nothing, so one from Python is read as flags are."""
    return _read(kind, structs.asdict(settings), "the settings")


def _read(kind: type[S], values: Mapping[str, Any], place: str) -> S:
    """A path may stand for text, and one value for a list of them."""
    from .config import ConfigNode  # with YAML, which `--help` does not need

    values = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
    types = get_type_hints(kind)
    for field in structs.fields(kind):
        value = values.get(field.name)
        if field.required and not value:
            raise CiprError(f"{as_flag(field.name)} is missing")
        if get_origin(types[field.name]) is tuple and isinstance(value, str):
            values[field.name] = [value]
    return ConfigNode(values, place).read(kind)


def _flag(field: inspect.Field) -> Option:
    assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
    flag, kind = as_flag(field.name), field.type.type
    text = field.type.extra_json_schema["description"] + default_note(field.default, field.required)
    is_repeated = isinstance(kind, inspect.VarTupleType)
    if isinstance(kind, inspect.VarTupleType):
        kind = kind.item_type
    if isinstance(kind, inspect.UnionType):  # with None
        kind = kind.types[0]

    if isinstance(kind, inspect.BoolType):
        return Option([f"{flag}/--no-{flag.removeprefix('--')}"], default=None, help=text)
    if isinstance(kind, inspect.LiteralType):
        return Option([flag], type=click.Choice(kind.values), multiple=is_repeated, help=text)
    value, metavar = _NUMBERS.get(type(kind), (str, "NAME"))
    if value is not int:
        metavar = _METAVARS.get(field.name.rpartition("_")[2], metavar)
    return Option([flag], type=value, metavar=metavar, multiple=is_repeated, help=text)
