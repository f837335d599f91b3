"""Rewrites the parts of the manual that come from the code: `python docs/generate.py`.

A part stands between `<!-- generated: KIND ARGUMENT -->` and `<!-- end -->`. `_KINDS` lists the kinds.
"""

import difflib
import importlib
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import click
import msgspec
import yaml

from cipr.core import Sample, Tool, read_sample
from cipr.core.jsontext import Json, spaced
from cipr.evaluator import compare
from cipr.evaluator.comparison import ComparisonRow, chart, signed
from cipr.evaluator.requests import ORIGINAL
from cipr.evaluator.summary import MEAN, percent
from cipr.pipeline.manifest import DEFAULTS, Source, Written, WrittenPerturbation
from cipr.pipeline.reference import manifest_schema, step_reference
from cipr.pipeline.suites import SUITES
from cipr.pipeline.synthetic import Synthetic
from cipr.transforms import DEFAULT_STEPS, STEPS, Canonicalize, Context, perturb

DOCS = Path(__file__).parent
RESULTS, CHART = DOCS.parent / "study/results", DOCS / "study.svg"
COMMANDS = {
    "cipr-data": "cipr.pipeline.cli",
    "cipr-train": "cipr.trainer.cli",
    "cipr-eval": "cipr.evaluator.cli",
    "cipr-serve": "cipr.serving.cli",
}
# Each map that a manifest may hold, with the keys that lead to it.
MAPS: dict[str, tuple[type[msgspec.Struct], list[str]]] = {
    "manifest": (Written, []),
    "source": (Source, ["sources"]),
    "synthetic": (Synthetic, ["sources", "synthetic"]),
    "canonicalize": (Canonicalize, ["canonicalize"]),
    "perturbation": (WrittenPerturbation, ["perturbations"]),
}

_ARMS = {
    "untrained": "the model as it is",
    "adapter": "labels for names, with no training",
    "standard": "plain fine-tuning",
    "multi": "fine-tuning on both sides",
    "control": "both sides, stressing the right tool",
    "cipr": "both sides, with the KL",
}
_CHARTED = ("untrained", "adapter", "multi", "control", "cipr")
_PART = re.compile(r"(<!-- generated: (\w+) ?([^\n]*) -->\n).*?(<!-- end -->)", re.DOTALL)
_DEFAULT = re.compile(r"\s*(?:\[default: (.*)\]|Default: (.*)\.|Required\.)$")
_WORDS = {"string": "text", "object": "map", "null": ""}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_COMMON_FLAGS = ("--json", "--version")  # which the reference explains once
_FEW_FLAGS, _LONGEST_DEFAULT, _SEEDS = 8, 40, 20
_EXAMPLE = yaml.safe_load((DOCS / "example.yaml").read_text(encoding="utf-8"))
_SAMPLE = read_sample(_EXAMPLE["sample"])
_DONORS = read_sample({"messages": [], "tools": _EXAMPLE["donors"]}).tools


def regenerated(page: str) -> str:
    return _PART.sub(lambda part: f"{part[1]}{_KINDS[part[2]](part[3])}\n{part[4]}", page)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns that no row fills are left out."""
    columns = [column for column in zip(head, *rows, strict=True) if any(column[1:])]
    top, *lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in zip(*columns, strict=True))
    return "\n".join([f"| {top} |", "|---" * len(columns) + "|", *(f"| {line} |" for line in lines)])


def _flags(program: str) -> str:
    main = importlib.import_module(COMMANDS[program]).main
    if not isinstance(main, click.Group):
        return _command(program, main, {})
    earlier: dict[str, list[tuple[str, ...]]] = {}
    commands = sorted(
        main.commands.items(), key=lambda named: (named[0] != "run", named[0])
    )  # others cite `run`
    return "\n\n".join(
        f"### {program} {name}\n\n{_command(f'{program} {name}', command, earlier)}"
        for name, command in commands
    )


def _command(name: str, command: click.Command, earlier: dict[str, list[tuple[str, ...]]]) -> str:
    """Where an `earlier` command has many of these flags, they are not repeated. This command joins those."""
    context = click.Context(command)
    options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    rows = [_flag(option, context) for option in options if option.opts[0] not in _COMMON_FLAGS]
    usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
    text, own = f"`{usage}`: {' '.join((command.help or '').split())}", rows
    for other, theirs in earlier.items():
        lacking = [f"`{_name(row)}`" for row in theirs if _name(row) not in map(_name, rows)]
        if sum(row in theirs for row in own) > max(_FEW_FLAGS, len(lacking)):
            text += (
                f" It also takes the flags of `{other}`"
                + f", less {', '.join(lacking)}" * bool(lacking)
                + "."
            )
            own = [row for row in own if row not in theirs]
    earlier[name] = rows
    return f"{text}\n\n{_table(('Flag', 'Default', 'Meaning'), own)}" if own else text


def _name(row: tuple[str, ...]) -> str:
    return re.split("[ `]", row[0])[1]


def _flag(option: click.Option, context: click.Context) -> tuple[str, ...]:
    spelling, _ = option.get_help_record(context) or ("", "")
    text, value = option.help or "", option.to_info_dict()["default"]
    default = "required" if option.required else "" if value is None or value is False else str(value)
    if stated := _DEFAULT.search(text):
        text, default = text[: stated.start()], stated[1] or stated[2] or "required"
    return f"`{spelling if default else spelling.partition(' / ')[0]}`", default, text


def _keys(name: str) -> str:
    struct, path = MAPS[name]
    schema = manifest_schema()
    for key in path:
        schema = next(_maps_in(schema["properties"][key]))
    defaults = {
        field.name: {"default": None if field.default is msgspec.NODEFAULT else field.default}
        for field in msgspec.structs.fields(struct)
        if not field.required
    }
    defaults |= {key: {"default": value} for key, value in DEFAULTS.items() if struct is Written}
    rows = (_option(key, defaults.get(key, {}) | own) for key, own in schema["properties"].items())
    return _table(("Key", "Takes", "Default", "Meaning"), rows)


def _maps_in(schema: Json) -> Iterator[Json]:
    if "properties" in schema:
        yield schema
    for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        yield from _maps_in(inner) if isinstance(inner, dict) else ()


def _step_options(_: str) -> str:
    rows = (
        (f"[`{step['name']}`](steps.md#{step['name']})" if index == 0 else "", *_option(*option))
        for step in step_reference()
        for index, option in enumerate(step["options"].items())
    )
    return _table(("Step", "Option", "Takes", "Default", "Meaning"), rows)


def _option(name: str, schema: Json) -> tuple[str, ...]:
    value = schema.get("default")
    if value in (None, msgspec.UNSET, [], (), {}):
        default = "" if "default" in schema else "required"
    else:
        default = f"`{text}`" if len(text := _as_yaml(value)) <= _LONGEST_DEFAULT else "built in"
    if (
        value
        and isinstance(value, list | tuple)
        and set(value) == set(schema.get("items", {}).get("enum", ()))
    ):
        default = "all"
    return f"`{name}`", _takes(schema), default, schema.get("description", "")


def _takes(schema: Json) -> str:
    if "anyOf" in schema:
        forms = list(dict.fromkeys(filter(None, map(_takes, schema["anyOf"]))))
        return ", ".join("list of those" if form == f"list of ({forms[0]})" else form for form in forms)
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return ", ".join(f"`{value}`" for value in values)
    if schema.get("type") == "array":
        items = _takes(schema.get("items", {}))
        return f"list of ({items})" if "," in items else f"list of {items}"
    kind = schema.get("type") or schema.get("$ref", "any").rpartition("/")[2]
    if (schema.get("minimum"), schema.get("maximum")) == (0, 1):
        return "0 to 1"
    bounds = " and ".join(f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_WORDS.get(kind, kind)} {bounds}".strip()


def _as_yaml(value: object) -> str:
    return yaml.safe_dump([msgspec.to_builtins(value)], default_flow_style=True, sort_keys=False, width=999)[
        1:-2
    ]


def _default(_: str) -> str:
    return "\n".join(["```text", *(f"- {_as_yaml(step)}" for step in DEFAULT_STEPS), "```"])


def _suites(names: str) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for suite in names.split():
        for entry in SUITES[suite]:
            groups.setdefault((suite, entry.group), []).append(f"`{entry.name}`")
    rows = ((f"`{suite}`", f"`{group}`", ", ".join(own)) for (suite, group), own in groups.items())
    return _table(("Suite", "Group", "Perturbations"), rows)


def _example(chain: str) -> str:
    """What the last of some steps does to the sample, after the others. With no steps, the sample."""
    if not chain:
        return "```text\n" + "\n".join(line for part in _shown(_SAMPLE) for line in part) + "\n```"
    *first, last = yaml.safe_load(chain)
    for seed in range(_SEEDS):  # a shuffle may happen to change nothing
        context, before = Context(random.Random(seed), _DONORS), _SAMPLE
        for step in first:
            before = _applied(step, before, context)
        parts = zip(_shown(before), _shown(_applied(last, before, context)), strict=True)
        if lines := [line for old, new in parts if old != new for line in _difference(old, new)]:
            title = f"# {_as_yaml(last)}" + f", after {', '.join(map(_as_yaml, first))}" * bool(first)
            is_plain = isinstance(last, str) and not first  # then the heading has said it all
            return "\n".join(["```diff", *([] if is_plain else [title]), *lines, "```"])
    raise ValueError(f"{chain} does not change the sample")


def _applied(step: str | Json, sample: Sample, context: Context) -> Sample:
    written: Json = step if isinstance(step, dict) else {step: {}}
    ((name, options),) = written.items()
    if name == "canonicalize":
        return msgspec.convert(options, Canonicalize).apply(sample)
    return perturb(sample, [msgspec.convert(options, STEPS[name])], context)[0]


def _difference(old: list[str], new: list[str]) -> Iterator[str]:
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        yield from (f"{' ' if kind == 'equal' else '-'} {line}" for line in old[start:end])
        yield from (f"+ {line}" for line in new[new_start:new_end] if kind != "equal")


def _shown(sample: Sample) -> list[list[str]]:
    """The request, the tools and the calls."""
    request = [f"user: {line}" for line in sample.messages[0].content.splitlines() if line]
    calls = [f"call: {call.name} {spaced(call.arguments)}" for call in sample.calls()]
    return [request, list(map(_signature, sample.tools)), calls]


def _signature(tool: Tool) -> str:
    arguments = ", ".join(tool.parameters["properties"])
    role = "tool" if tool.origin.role == "same" else tool.origin.role
    return f"{role}: {tool.name}({arguments}) {tool.description}".strip()


def _arms(part: str) -> dict[str, list[Path]]:
    """The study's kept runs, with an arm's seeds together."""
    return {arm: runs for arm in _ARMS if (runs := sorted(RESULTS.glob(f"{part}/{arm}_seed*")))}


def _lines(arms: Mapping[str, list[Path]]) -> dict[str, ComparisonRow]:
    (rows,) = compare(arms).rows.values()
    return {row.title: row for row in rows if row.level != "type"}


def _leads(arms: Mapping[str, list[Path]], other: str) -> dict[str, str]:
    """By how much `cipr` is above another arm, on each line."""
    lines = _lines({arm: arms[arm] for arm in (other, "cipr")})
    return {title: signed(row.scores["cipr"].difference) for title, row in lines.items()}


def _study_arms(_: str) -> str:
    def row(arm: str) -> list[str]:
        cells, leads = [f"`{arm}`: {_ARMS[arm]}"], _leads(arms, arm)
        for title in (ORIGINAL, MEAN):
            score = lines[title].scores[arm]
            seeds = f" ({', '.join(f'{100 * run:.1f}' for run in score.runs)})" * (len(score.runs) > 1)
            cells += [percent(score.accuracy, interval=False) + seeds, leads[title]]
        return cells

    lines = _lines(arms := _arms("test"))
    return _table(("Arm", "Original", "`cipr`'s lead", "Held-out mean", "`cipr`'s lead"), map(row, arms))


def _study_conditions(part: str) -> str:
    leads = _leads(arms := _arms(part), "untrained")
    rows = (
        (
            title,
            str(row.turns),
            *(percent(s.accuracy, interval=False) for s in row.scores.values()),
            leads[title],
        )
        for title, row in _lines(arms).items()
    )
    return _table(("Interface", "Turns", *arms, "cipr vs untrained"), rows)


def study_chart() -> str:
    return chart(compare({arm: runs for arm, runs in _arms("test").items() if arm in _CHARTED}))


_KINDS: dict[str, Callable[[str], str]] = {
    "flags": _flags,
    "keys": _keys,
    "step_options": _step_options,
    "default": _default,
    "suites": _suites,
    "example": _example,
    "study_arms": _study_arms,
    "study_conditions": _study_conditions,
}

if __name__ == "__main__":
    CHART.write_text(study_chart(), encoding="utf-8")
    for path in (DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))):
        if (new := regenerated(old := path.read_text(encoding="utf-8"))) != old:
            path.write_text(new, encoding="utf-8")
            print(f"Rewrote {path.name}")
