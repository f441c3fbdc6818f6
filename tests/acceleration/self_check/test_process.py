import sys

from detr_plugins.acceleration.self_check import process


def test_prestarted_process_takes_the_task_or_is_stopped(tmp_path, monkeypatch):
    script = "import os, sys; print(os.getpid(), sys.stdin.read())"
    monkeypatch.setattr(process, "COMMAND", [sys.executable, "-S", "-c", script])
    process.prestart_process()
    (idle_process,) = process._idle_processes
    assert process.run_task(tmp_path, 60) == (0, f"{idle_process.pid} {tmp_path}\n")
    process.prestart_process()
    (idle_process,) = process._idle_processes
    process.stop_idle_process()
    assert idle_process.returncode == -9
