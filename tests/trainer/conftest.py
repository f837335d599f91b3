import pytest

import tiny
from cipr.core import Pair
from cipr.trainer import Policy
from helpers import all_rows, assistant, build_records, call, record, user


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """Settings for GRPO on short pairs, from a model that writes calls but cannot tell a twin."""
    folder = tmp_path_factory.mktemp("toy")
    tools = [
        {"name": "go", "description": "Go.", "parameters": {"to": {"type": "integer", "description": "To."}}}
    ]
    records = [record(tools=tools, messages=[user(f"To {n}"), assistant(call("go", to=n))]) for n in range(4)]
    steps = [{"add_twins": {"phrases": ["Bad."], "balanced": False}}]
    dataset = build_records(folder, records, perturbations={"twins": steps}, canonicalize={"arguments": True})
    sides = []
    for pair in map(Pair.from_row, all_rows(dataset)):
        request, turn = pair.perturbed.messages
        sides.append(pair.canonical)
        for each in pair.perturbed.tools:
            sides.append(
                pair.perturbed.replace(
                    messages=(request, turn.replace(calls=(turn.calls[0].replace(name=each.name),)))
                )
            )
    policy = tiny.fit(Policy(tiny.model(), tiny.tokenizer(), "pythonic"), sides, until=0.3)
    policy.model.save_pretrained(folder / "model")
    policy.tokenizer.save_pretrained(folder / "model")
    return {
        "data": str(dataset.folder),
        "model": str(folder / "model"),
        "algorithm": "grpo",
        "notation": "pythonic",
        "batch_size": 4,
        "max_new_tokens": 20,
        "max_steps": 2,
        "precision": "fp32",
        "warmup_steps": 0,
        "schedule": "constant",
    }
