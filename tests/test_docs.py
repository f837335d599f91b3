"""Runs the code blocks of each page in order, in a scratch folder and with a tiny model."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import tiny
from helpers import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# CI runs the first two, and test_install.py the third.
RUN_ELSEWHERE = {"make test", "make lint", 'pip install ".[train]"'}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    tiny.model(vocabulary=len(tokenizer)).save_pretrained(folder)
    return folder


def commands(block):
    for line in block.splitlines():
        if line == "make demo":
            yield from re.findall(r'\t"\$\(BIN\)/(cipr-\w+)"(.*)', (ROOT / "Makefile").read_text())
        elif line not in RUN_ELSEWHERE:
            yield (line,)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, stand_in):
    shutil.copytree(ROOT / "manifests", tmp_path / "manifests")
    # A folder of the model's name takes the place of the download, for flags and for recipes.
    for folder in (tmp_path, tmp_path / "manifests"):
        shutil.copytree(stand_in, folder / MODEL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CIPR_CACHE": "cache", "HF_DATASETS_CACHE": "cache"}

    def run(command, **options):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, f"{command}\n{done.stderr}"

    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if name := re.match(r"# (\S+\.(?:yaml|py))\n", block):
            (tmp_path / name[1]).write_text(block)
        elif language == "python":
            run([sys.executable, "-c", block])
        else:
            assert language == "sh"
            for parts in commands(block):
                run("".join(parts), shell=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]+)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / target).read_text()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text.lower().replace("`", "")


def test_the_public_names_are_the_documented_ones():
    table = re.findall(r"^\| `(cipr\.\w+)` \|(.*)", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    assert len(table) == 6
    for package, names in table:
        module = importlib.import_module(package)
        assert sorted(re.findall(r"`(\w+)`", names)) == sorted(module.__all__)
        assert all(hasattr(module, name) for name in module.__all__)
