"""The model card."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from ..support.model_info import ModelInfo
from ..support.tables import markdown_table
from .work import Metrics

_SHOWN = ("algorithm", "method", "batch_size", "learning_rate", "freeze_layers", "lora_rank", "seed")
_CANONICAL = (
    "It expects canonical names, such as `function_01`. "
    "`cipr.serving.Adapter.from_model` translates an application's requests and the replies."
)
_BODY = """\
# A tool-calling model

Fine-tuned with cipr-toolkit, which implements Cross-Interface Policy Regularization (Tajdini, Kaur and Qi,
arXiv 2610.20576). {names} `cipr.json` has the whole recipe, and says how to prompt it.

{settings}
"""


def model_card(info: ModelInfo, validation: Sequence[Metrics]) -> str:
    recipe, base = info.recipe, Path(info.recipe["model"])
    header = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["tool-calling", "function-calling", "cipr", recipe["algorithm"]],
    } | ({} if base.is_dir() else {"base_model": recipe["model"]})
    settings = {"base model": base.name if base.is_dir() else recipe["model"], "steps": info.steps}
    settings |= {key.replace("_", " "): recipe[key] for key in _SHOWN if recipe[key] or key == "seed"}
    settings |= {"notation": info.notation, "thinking": "on" if info.thinking else "off"}
    text = _BODY.format(
        names=_CANONICAL if info.canonicalize else "It was trained on the tools' own names.",
        settings=markdown_table(["Setting", "Value"], [[key, str(value)] for key, value in settings.items()]),
    )
    if validation:
        ends = validation[0], validation[-1]
        rows = [[key, *(f"{end[key]:.4f}" for end in ends)] for key in ends[0] if key != "step"]
        head = ["Measure", *(f"Step {end['step']}" for end in ends)]
        text += f"\n## Validation\n\n{markdown_table(head, rows)}\n"
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n{text}"
