"""Distributed training on CPU ranks."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support.runs import make_run_config, read_logged_values, run_process


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_nodes_stay_synchronized(shapes, tmp_path):
    """Each node has one CPU rank and a separate launcher, as docs/training.md describes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def run_node(rank):
        command = ["torchrun", "--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1"]
        command += [f"--master-port={port}", "-m", "tests.training.ranks", shapes, tmp_path]
        return run_process(*command, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo").stdout

    with ThreadPoolExecutor(2) as executor:
        for rank, output in enumerate(executor.map(run_node, range(2))):
            assert f"rank {rank} passed" in output


@pytest.mark.slow
def test_mim_launches_cpu_ranks(shapes, tmp_path):
    make_run_config("detr_r50", shapes, tmp_path).dump(config := tmp_path / "c.py")
    flags = ["--launcher", "pytorch", "--gpus", "2"]
    run_process("mim", "train", "mmdet", config, *flags, CUDA_VISIBLE_DEVICES="")
    assert len(read_logged_values(tmp_path)) == 2  # 8 images, on 2 ranks with batch size 2.
