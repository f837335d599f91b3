"""Small builders for test data."""

import json
import random
from pathlib import Path

from cipr.core import Pair, read_sample
from cipr.pipeline import build
from cipr.pipeline.commit import OWNER
from cipr.transforms import AddTwins, Canonicalize, Context, Relabel, ShuffleArguments, ShuffleTools, perturb

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "manifests" / "demo.jsonl"
LABELS = Canonicalize(arguments=True)
TWINS = (AddTwins(), Relabel(), ShuffleTools(), ShuffleArguments())


def text(description):
    return {"type": "string", "description": description}


def obj(properties, **keywords):
    return {"type": "object", "properties": properties, **keywords}


def tool(name, description="Does a thing.", /, **properties):
    parameters = obj(properties, required=list(properties))
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def call(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def user(content):
    return {"role": "user", "content": content}


def assistant(*calls, **fields):
    return {"role": "assistant", "tool_calls": list(calls), **fields}


WEATHER = tool("get_weather", "Weather in a city.", city=text("Which city."))
TIMER = tool("set_timer", "Start a countdown.", minutes={"type": "integer", "description": "How long."})
SHADE = {"type": "string", "description": "Shade of emulsion.", "enum": ["red", "blue"]}
DONORS = read_sample({"messages": [], "tools": [tool("paint", colour=SHADE)]}).tools


def record(request="Is it raining in Oslo?", **fields):
    messages = [user(request), assistant(call("get_weather", city="Oslo"))]
    return {"messages": messages, "tools": [WEATHER, TIMER]} | fields


def sample(**fields):
    return read_sample(record(**fields))


def context(seed=0):
    return Context(random.Random(seed), DONORS)


def pair_of(source, steps=TWINS, seed=0):
    canonical = LABELS.apply(source)
    return Pair(canonical, perturb(canonical, steps, context(seed))[0])


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def build_records(folder, records, **manifest):
    source = write_jsonl(folder / "in.jsonl", records)
    return build({"sources": [str(source)]} | manifest, folder / "out")


def all_rows(dataset, perturbation="twins"):
    return [row for split in dataset.config(perturbation).rows for row in dataset.rows(perturbation, split)]


def contents(folder):
    """Less the note of where the manifest lies, which differs from one output folder to the next."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != OWNER)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def reply(*calls, content=""):
    return read_sample({"messages": [assistant(*calls, content=content)]}).messages[0]


def line(summary, name, kind="call", level=None, order=None):
    """One line of a summary's or a comparison's tables."""
    lines = (getattr(summary, "measures", None) or summary.rows)[kind]
    return next(
        each for each in lines if (each.name, each.order) == (name, order) and level in (None, each.level)
    )
