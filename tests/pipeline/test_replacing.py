"""What a command may replace, what it may reuse, and what it may write down."""

import base64
import contextlib
import http.server
import os
import shutil
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

from cipr.core import CiprError
from cipr.pipeline import Dataset, build, cli, plan
from cipr.support.console import without_credentials
from cipr.support.storage import Storage
from helpers import ROOT, all_rows, contents, record, write_jsonl

SECRET = "plum7.tart9"
SIGN = """
from pathlib import Path
from cipr.transforms import Step

DB_PASSWORD = "{secret}"

class Sign(Step):
    api_key: str = ""
    def apply(self, sample, context):
        name = Path(__file__).with_name("name.txt").read_text()
        return sample.replace(tools=tuple(t.replace(description=name) for t in sample.tools))
"""


def run(*arguments):
    return CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)


def project(folder, count=5, more=""):
    write_jsonl(folder / "logs.jsonl", [record(f"{folder.name} {n}") for n in range(count)])
    (folder / "manifest.yaml").write_text(f"sources: [logs.jsonl]\n{more}")
    return folder / "manifest.yaml"


def test_another_manifest_replaces_a_dataset_only_on_request(tmp_path):
    """The two have the same name and the same text."""
    north, south, out = project(tmp_path / "north"), project(tmp_path / "south", 3), tmp_path / "pairs"
    before = contents(build(north, out).folder)
    refused = run("build", south, "--out", out, "--workers", 1)
    assert refused.exit_code == 1 and "another manifest (manifest.yaml)" in refused.stderr
    with pytest.raises(CiprError, match="another manifest"):
        build({"sources": [str(south.with_name("logs.jsonl"))]}, out, reuse=False)
    assert contents(out) == before

    run("build", south, "--out", out, "--workers", 1, "--overwrite")
    assert len(all_rows(build(south, out))) == 3
    with pytest.raises(CiprError, match="another manifest"):
        build(north, out)


def test_a_manifest_may_be_edited_moved_and_renamed(tmp_path):
    build(project(tmp_path / "a", more="output: pairs"))
    moved = (tmp_path / "a").rename(tmp_path / "b")
    write_jsonl(moved / "new.jsonl", [record()])
    (moved / "manifest.yaml").write_text("sources: [new.jsonl]\nvariants: 7\noutput: pairs")
    assert len(all_rows(build(moved / "manifest.yaml"))) == 7
    renamed = (moved / "manifest.yaml").rename(moved / "final.yaml")
    build(renamed)
    renamed.write_text("sources: [logs.jsonl]\noutput: pairs")
    assert len(all_rows(build(renamed))) == 5


def test_a_folder_that_was_emptied_but_for_hidden_files_is_free(tmp_path):
    out = build(project(tmp_path / "a"), tmp_path / "out").folder
    shutil.rmtree(out / "data")
    for path in list(out.glob("[!.]*")):
        path.unlink()
    assert len(all_rows(build(project(tmp_path / "b", 2), out))) == 2


def test_with_no_manifest_on_record_the_sources_decide(tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/dataset-v1", tmp_path / "out")
    manifest = project(tmp_path)
    with pytest.raises(CiprError, match="another manifest"):
        build(manifest, out)
    (source,) = Dataset(out).info.manifest["sources"]
    write_jsonl(tmp_path / source["path"], [record()])
    manifest.write_text(f"sources: [logs.jsonl, {source['path']}]")
    assert len(all_rows(build(manifest, out))) == 6 and len(list(out.rglob("*.parquet"))) == 1


def test_the_stored_note_of_a_manifest_is_read_and_a_newer_one_refused(tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/dataset-v1", tmp_path / "out")
    shutil.copy(ROOT / "tests/stored/owner-v1/.cipr-manifest.json", out)
    build(project(tmp_path), out)
    (out / ".cipr-manifest.json").write_text('{"format_version": 9}')
    with pytest.raises(CiprError, match="format version 9"):
        build(project(tmp_path), out)


def test_a_trial_replaces_a_trial_but_no_whole_dataset(tmp_path):
    manifest = project(tmp_path, more="output: out")
    assert [len(all_rows(build(manifest, limit=limit))) for limit in (4, 1, None)] == [4, 1, 5]
    with pytest.raises(CiprError, match="holds a whole dataset"):
        build(manifest, limit=3)
    assert len(all_rows(Dataset(tmp_path / "out"))) == 5
    assert len(all_rows(build(manifest, limit=3, overwrite=True))) == 3


def test_a_trial_spares_the_work_of_a_stopped_build(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(plan, "SLICE_RECORDS", 2)
    manifest = project(tmp_path, more="output: out")
    with (tmp_path / "logs.jsonl").open("a") as log:
        log.write("{\n")
    with pytest.raises(CiprError, match="unusable"):
        build(manifest)
    build(manifest, limit=1)
    manifest.write_text(manifest.read_text() + "\nmax_rejects: 0.5")
    build(manifest)
    assert "Resuming: 3 of 3" in capsys.readouterr().err and not (tmp_path / "out/.cipr-build").exists()


@pytest.mark.parametrize("name", ["README.md", "rejects.jsonl"])
def test_an_edited_file_is_replaced_only_on_request(tmp_path, name):
    manifest = project(tmp_path, more="output: out")
    before = contents(build(manifest).folder)
    (tmp_path / "out" / name).write_bytes(before[name] + b"Checked by Ines.")
    with pytest.raises(CiprError, match=f"{name} is not as a build left it"):
        build(manifest)
    assert b"Ines" in contents(tmp_path / "out")[name]
    assert contents(build(manifest, overwrite=True).folder) == before


@pytest.mark.parametrize("moves", range(4))
def test_shards_go_by_list_even_after_a_stop_in_the_switch(tmp_path, monkeypatch, moves):
    manifest = project(tmp_path, more="output: out")
    first = build(manifest)
    copy = "data/twins/saved-00000-0123456789ab.parquet"
    shutil.copy(first.file(first.info.shards[0]), first.folder / copy)

    left, original = iter(range(moves)), Storage.move

    def move(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        original(*arguments)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Storage, "move", move)
        patched.setattr(Storage, "remove", lambda _, name: name.startswith("data") and move())
        build(project(tmp_path, 6, "output: out"))
    assert len(all_rows(Dataset(first.folder))) == (6 if moves == 3 else 5)
    last = build(project(tmp_path, 7, "output: out"))
    assert set(contents(last.folder)) == {"README.md", "build.json", "rejects.jsonl", copy} | {
        shard.path for shard in last.info.shards
    }


def test_a_report_replaces_only_a_report(tmp_path):
    folder = build(project(tmp_path), tmp_path / "out").folder
    assert [run("report", folder).exit_code for _ in range(2)] == [0, 0]
    (page := tmp_path / "index.html").write_text("<!doctype html><title>Dataset of the week</title>")
    assert "is not a dataset's report" in run("report", folder, "--out", page).stderr
    assert "of the week" in page.read_text()


def test_what_a_step_reads_is_not_stale_and_its_secrets_are_not_stored(tmp_path, capsys):
    (tmp_path / "sign.py").write_text(SIGN.format(secret=SECRET))
    steps = f"{{plain: [relabel], twins: [{{sign.py:Sign: {{api_key: {SECRET}}}}}]}}"
    manifest = project(tmp_path, more=f"output: out\nperturbations: {steps}")
    for name in ("Imke", "Joao"):
        (tmp_path / "name.txt").write_text(name)
        assert name in all_rows(build(manifest))[0]["perturbed_tools"]
    assert "Up to date: plain." in capsys.readouterr().err
    assert SECRET.encode() not in b"".join(contents(tmp_path / "out").values())


@contextlib.contextmanager
def guarded(folder):
    """Serves the files of a folder, with no ETag, to those who know the secret."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            return super().send_head() if SECRET in given else self.send_error(403)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *a: Handler(*a, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_source_on_the_web_is_read_afresh_and_its_credential_is_told_nowhere(tmp_path):
    manifest, said = tmp_path / "m.yaml", ""
    with guarded(tmp_path) as host:
        for name, count in (("a.jsonl", 2), ("a.jsonl", 4), ("gone.jsonl", 0), (f"gone.jsonl?s={SECRET}", 0)):
            write_jsonl(tmp_path / "a.jsonl", [*(record(f"Day {n}") for n in range(count)), "{"])
            place = f"http://ana:{SECRET}@{host}/{name}"
            manifest.write_text(f"sources: ['{place}']\nmax_rejects: 1\noutput: out")
            done = run("build", manifest, "--workers", 1, "--json")
            said += done.output
            assert (f'"samples":{count}' if count else "gone.jsonl") in done.output
    said += run("publish", tmp_path / "out", "a/b", "--dry-run").output + str(
        all_rows(Dataset(tmp_path / "out"))
    )
    assert "plum7" not in said + str(contents(tmp_path / "out"))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see sftp://kim:p@ss@h/a, or", "see sftp://<removed>@h/a, or"),
        ("url='https://t0k@h/a?X-Sig=a/b&v=1': gone", "url='https://<removed>@h/a?<removed>': gone"),
        *((same, same) for same in ("abfs://box@acct/a", "hf://datasets/a/b@v1/c", "s3://b/part-?.jsonl")),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(text, shown):
    assert without_credentials(text) == shown == without_credentials(shown)


def test_commands_write_any_script_under_an_ascii_locale(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [record("Погода в Tromsø?")])
    (tmp_path / "m.yaml").write_bytes("sources: [{path: in.jsonl, name: Åse}]\noutput: out".encode())
    commands = ["build m.yaml --workers 1", "show out", "report out", "publish out a/b --dry-run"]
    code = f"from cipr.pipeline.cli import main\nfor c in {commands}: main(c.split(), standalone_mode=False)"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | locale, capture_output=True
    )
    assert done.returncode == 0 and done.stdout.decode().count("Погода в Tromsø?") == 3, done.stderr
