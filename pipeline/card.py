"""The dataset card, whose header also tells `datasets` where the configs and splits are."""

import yaml

from ..core.jsontext import Json
from ..support.tables import markdown_table
from .manifest import Manifest
from .store import BuildInfo

_BODY = """\
# Paired tool-calling interfaces

Each row shows one conversation under two interfaces, a canonical and a perturbed one, with the map between
their tools and arguments. Built by cipr-toolkit {version} for Cross-Interface Policy Regularization
(Tajdini, Kaur and Qi, arXiv 2610.20576).

{configs}

## Columns

| Column | Holds |
|---|---|
| `id`, `sample_id`, `variant` | the row, its sample, and which draw of the perturbation it is |
| `source`, `source_id`, `meta` | the file it came from, its own id there, and its other fields as JSON |
| `messages`, `perturbed_messages` | the conversation, as JSON in OpenAI's chat shape |
| `tools`, `perturbed_tools` | the tools, as JSON in OpenAI's shape |
| `answers`, `perturbed_answers` | as JSON, all that the source accepts for the last turn, or null |
| `alignment` | for each perturbed tool: its role, and its names and arguments on each side |
| `skipped` | steps that could not apply |

## Sources

{sources}

Of {counts.records:,} records, {counts.samples:,} became samples and {counts.rejects:,} were rejected.
`rejects.jsonl` gives the reasons; `build.json` has the manifest, the counts and the hashes.
"""


def dataset_card(info: BuildInfo, manifest: Manifest) -> str:
    header = {
        "tags": ["tool-calling", "function-calling", "robustness", "cipr"],
        "task_categories": ["text-generation"],
        "configs": [_config_header(info, name, index == 0) for index, name in enumerate(info.configs)],
    }
    configs = [
        [
            name,
            ", ".join(step.step_name() for step in manifest.perturbations[name].steps),
            ", ".join(f"{split} {rows:,}" for split, rows in config.rows.items()),
        ]
        for name, config in info.configs.items()
    ]
    sources = [
        [source.name or f"source {number}", source.license or "not stated", source.citation or ""]
        for number, source in enumerate(manifest.sources, 1)
    ]
    body = _BODY.format(
        version=info.cipr_version,
        configs=markdown_table(["Config", "Steps", "Rows"], configs),
        sources=markdown_table(["Source", "Licence", "Credit"], sources),
        counts=info.counts,
    )
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n{body}"


def _config_header(info: BuildInfo, name: str, is_default: bool) -> Json:
    """Files are listed one by one: a glob would mix old and new shards during a rebuild."""
    files = [
        {"split": split, "path": [s.path for s in info.shards if (s.perturbation, s.split) == (name, split)]}
        for split in info.configs[name].rows
    ]
    return {"config_name": name, "data_files": files} | ({"default": True} if is_default else {})
