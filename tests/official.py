"""BFCL's own checker and data, from the `bfcl-eval` package."""

import functools
import importlib.util
import sys
import types
from pathlib import Path

from cipr.pipeline.readers.formats import FORMATS, SourceFile
from helpers import read_jsonl

DATA = Path(importlib.util.find_spec("bfcl_eval").origin).parent / "data"
CATEGORIES = [
    *("simple_python", "simple_java", "simple_javascript", "multiple", "parallel", "parallel_multiple"),
    *("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"),
]

# The real module imports the client of every vendor.
sys.modules["bfcl_eval.constants.model_config"] = types.SimpleNamespace(
    MODEL_CONFIG_MAPPING={"any": types.SimpleNamespace(underscore_to_dot=False)}
)


class Item:
    def __init__(self, category, record, truth, file):
        self.id, self.category, self.tools, self.truth = record["id"], category, record["function"], truth
        self.language = next((name for name in ("javascript", "java") if name in category), "python")
        self.sample = FORMATS["bfcl"].convert(record, file)

    def passes(self, calls, tools=None):
        from bfcl_eval.constants.enums import Language
        from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

        made = [{call.name: call.arguments} for call in calls]
        verdict = ast_checker(
            tools or self.tools, made, self.truth, Language(self.language), self.category, "any"
        )
        return verdict["valid"]


@functools.cache
def items():
    found = {}
    for category in CATEGORIES:
        path = DATA / f"BFCL_v4_{category}.json"
        truths = read_jsonl(DATA / "possible_answer" / path.name)
        file = SourceFile(path, {f"possible_answer/{path.name}": {truth["id"]: [truth] for truth in truths}})
        for record, truth in zip(read_jsonl(path), truths, strict=True):
            found[record["id"]] = Item(category, record, truth["ground_truth"], file)
    return found
