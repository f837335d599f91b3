import itertools
import json
import re
import shlex
import shutil
import subprocess

import pytest
import yaml
from click.testing import CliRunner

import official
import tiny
from cipr.evaluator import compare
from cipr.evaluator.cli import main as eval_command
from cipr.pipeline import build
from cipr.pipeline.cli import main as data_command
from cipr.trainer import Recipe
from cipr.trainer.cli import main as train_command
from cipr.transforms.phrases import INFERIOR
from helpers import ROOT, line, read_jsonl

MANIFEST = ROOT / "study/data.yaml"
COMMANDS = {"cipr-data": data_command, "cipr-train": train_command, "cipr-eval": eval_command}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    assert CliRunner().invoke(data_command, ["fetch", "bfcl"]).exit_code == 0
    return build(MANIFEST, tmp_path_factory.mktemp("study"))


def letters(text):
    return re.sub(r"[\W_]", "", text.lower())


def test_the_splits_share_no_request_and_no_called_tool(data):
    """By BFCL's own files, whatever the build made of them."""
    traits = {}
    for category in official.CATEGORIES:
        file = f"BFCL_v4_{category}.json"
        for item, answer in zip(
            read_jsonl(official.DATA / file),
            read_jsonl(official.DATA / "possible_answer" / file),
            strict=True,
        ):
            requests = [message["content"] for message in item["question"][0] if message["role"] == "user"]
            traits[item["id"]] = set(map(letters, itertools.chain(requests, *answer["ground_truth"])))
    ids = {s: [row["source_id"] for row in data.rows("training", s)] for s in ("train", "validation", "test")}
    assert len(ids["test"]) >= 300
    for one, other in itertools.combinations(ids.values(), 2):
        assert not set().union(*map(traits.get, one)) & set().union(*map(traits.get, other))


def test_every_item_offers_a_choice(data):
    assert min(len(json.loads(row["tools"])) for row in data.rows("training", "test")) == 2


def test_the_new_wording_has_no_telling_word_of_the_old():
    (step, _) = yaml.safe_load(MANIFEST.read_text())["perturbations"]["twins-new-wording"]["steps"]
    new, old = (
        set(re.findall(r"\w{5,}", " ".join(p).lower())) for p in (step["add_twins"]["phrases"], INFERIOR)
    )
    assert new and not new & old


def make(*arguments):
    """What `make` would print, with our own commands run in this process, which has torch loaded."""
    plan = subprocess.check_output(["make", "--dry-run", "--silent", *arguments], text=True)
    printed = ""
    for command in plan.replace("\\\n", " ").splitlines():
        name, *flags = shlex.split(command.partition(" > ")[0])
        if name in COMMANDS:
            done = CliRunner().invoke(COMMANDS[name], flags, catch_exceptions=False)
            assert done.exit_code == 0, done.output
            printed += "" if " > " in command else done.stdout
        else:
            subprocess.run(command, shell=True, check=True)
    return printed


def test_the_study_runs_from_end_to_end_with_a_tiny_model(data, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "study", tmp_path / "study", ignore=shutil.ignore_patterns("results"))
    shutil.copytree(data.folder, tmp_path / "out/study/data")  # the build goes on from it
    model = tiny.save(tmp_path / "model")
    small = ["SEEDS=1", "TRIED=$(ONE_SEED)", "TRAIN=--max-steps 1 --freeze-layers 1", "EVAL=--limit 2"]
    monkeypatch.chdir(tmp_path)
    printed = make("--file", "study/study.mk", f"MODEL={model}", *small, "all", "keep")
    assert "| Interface | Turns | untrained | standard | multi | cipr | cipr vs multi |" in printed
    for name in ("twins", "twins-new-wording", "renaming", "typos", "distractors", "cost, cheap second"):
        assert f"\n| {name} |" in printed
    saved = {
        path.parent.name.partition("_")[0]: json.loads(path.read_text())
        for path in tmp_path.glob("out/study/models/*/cipr.json")
    }
    assert {arm: (info["recipe"]["method"], bool(info["canonicalize"])) for arm, info in saved.items()} == {
        "standard": ("standard", False),
        "multi": ("multi", True),
        "cipr": ("cipr", True),
    }
    assert (tmp_path / "out/study/twins.svg").is_file()
    assert len(list(tmp_path.glob("study/results/*/*/run.json"))) == 2 + 4 + 4 + 2 + 2


def test_the_chosen_settings_did_best_on_validation_and_give_the_default_weight():
    runs = {run.name.removesuffix("_seed0"): run for run in ROOT.glob("study/results/validation/*")}
    comparison = compare(runs)
    original, twins = (
        {run: score.accuracy.value for run, score in line(comparison, name).scores.items()}
        for name in ("original", "twins")
    )
    chosen = dict(re.findall(r"^(MULTI|CIPR) := (.*)", (ROOT / "study/study.mk").read_text(), re.MULTILINE))
    multi, cipr = ([run for run in runs if run.startswith(method)] for method in ("multi", "cipr"))
    assert len(multi) == len(cipr) > 1
    assert chosen["MULTI"] == max(multi, key=twins.get)
    harmless = [run for run in cipr if original[run] >= original[chosen["MULTI"]] - 0.01]
    assert chosen["CIPR"] == max(harmless, key=twins.get)
    assert Recipe(data="", model="").rescoring == float(chosen["CIPR"].rpartition("_kl")[2])
