"""What one would write without cipr: `python map_script.py IN.jsonl OUT.parquet`, on `datasets.map`.

It renames only top-level arguments, rewrites no mention, marks every twin alike and checks nothing.
"""

import json
import random
import sys
import tempfile
from copy import deepcopy

import datasets


def relabelled(messages: list[dict], names: dict[str, str], arguments: dict[str, dict]) -> list[dict]:
    messages = deepcopy(messages)
    for function in (call["function"] for turn in messages for call in turn.get("tool_calls", ())):
        given, labels = function["arguments"], arguments.get(function["name"], {})
        given = json.loads(given) if isinstance(given, str) else given
        function["name"] = names.get(function["name"], function["name"])
        function["arguments"] = {labels.get(k, k): v for k, v in given.items()}
    return messages


def to_pair(line: dict[str, str]) -> dict[str, str]:
    record = json.loads(line["text"])
    tools, names, arguments = deepcopy(record["tools"]), {}, {}
    for number, function in enumerate((tool["function"] for tool in tools), 1):
        schema = function["parameters"]
        labels = {key: f"arg_{n:02}" for n, key in enumerate(schema.setdefault("properties", {}), 1)}
        schema["properties"] = dict(zip(labels.values(), schema["properties"].values(), strict=True))
        schema["required"] = [labels.get(key, key) for key in schema.get("required", ())]
        arguments[function["name"]] = labels
        names[function["name"]] = function["name"] = f"function_{number:02}"
    messages = relabelled(record["messages"], names, arguments)

    rng, right, twins = random.Random(record["id"]), deepcopy(tools), deepcopy(tools)
    for twin in twins:
        twin["function"]["description"] += " No longer maintained."
    offered, drawn = right + twins, {}
    for tool, number in zip(offered, rng.sample(range(100), len(offered)), strict=True):
        function, label = tool["function"], f"function_{number:02}"
        drawn.setdefault(function["name"], label)
        properties = list(function["parameters"]["properties"].items())
        rng.shuffle(properties)
        function["name"], function["parameters"]["properties"] = label, dict(properties)
    rng.shuffle(offered)
    return {
        "id": record["id"],
        "messages": json.dumps(messages),
        "tools": json.dumps(tools),
        "perturbed_messages": json.dumps(relabelled(messages, drawn, {})),
        "perturbed_tools": json.dumps(offered),
        "alignment": json.dumps([names, arguments, drawn]),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        lines = datasets.Dataset.from_text(sys.argv[1], cache_dir=cache)
        lines.map(to_pair, remove_columns="text", num_proc=2).to_parquet(sys.argv[2])
