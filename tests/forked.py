"""Running Python in a process of its own, forked from one that has spent the seconds to import torch."""

import importlib.metadata
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["peft", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama"]
)
SCRIPTS = {each.name: each for each in importlib.metadata.distribution("cipr-toolkit").entry_points}


def run(arguments, cwd=".", env=None):
    """Like `subprocess.run`, for a command of ours or a Python file. `env` comes too late for torch."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("stdout", "stderr")]
        given = list(map(str, arguments)), str(cwd), dict(env or os.environ), logs
        process = _CONTEXT.Process(target=_main, args=given)
        process.start()
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(log.read_text() for log in logs))


def _main(arguments, cwd, env, logs):
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.update(env)
    sys.argv = arguments
    if arguments[0] in SCRIPTS:
        SCRIPTS[arguments[0]].load()(prog_name=arguments[0])
    else:
        runpy.run_path(arguments[0], run_name="__main__")
