"""Subprocesses forked from a server that has imported the framework, which saves most of their time."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import mmdet

from detr_plugins.leaderboard import builder, processes  # noqa: F401  The server preloads `builder`.

from .runs import reduce_startup_overhead


def _get_forkserver_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return context


def run_in_fork(function, *arguments, timeout_seconds=600):
    """Call `function` in a new process, and return its exit status, or None after the timeout."""
    process = _get_forkserver_context().Process(target=function, args=arguments)
    process.start()
    process.join(timeout_seconds)
    status = process.exitcode
    process.kill()
    process.join()
    return status


def _emulate_python(arguments, environment, log_path):
    with open(log_path, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # As in a new interpreter.
    reduce_startup_overhead()
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def run_python(command, env, **_):
    """Replace `subprocess.run`, for a Python command with a script or with -c."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "output.txt")
        status = run_in_fork(_emulate_python, command[1:], env, log_path)
        return subprocess.CompletedProcess(command, status, log_path.read_text(), "")


def get_mmdet_tool_path(script):
    return Path(mmdet.__file__).parent / ".mim/tools" / script


def run_mmdet_tool(script, *arguments):
    """Run one of MMDetection's scripts, as `mim train` and `mim test` do, and return its output."""
    result = run_python([sys.executable, *map(str, (get_mmdet_tool_path(script), *arguments))], {})
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout


def fork_leaderboard_processes(monkeypatch):
    monkeypatch.setattr(processes, "get_context", lambda _: _get_forkserver_context())
