"""Run ranks in processes that are forked from one server, which imports the libraries once."""

import gc
import multiprocessing
import os
import socket
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tests.stages import install_stage_patches

_TIMEOUT_SECONDS = 600
_PRELOADED_MODULES = [
    "onnxscript.function_libs.torch_lib.ops",
    "tests.harness",
    "tests.processes",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
]


def get_fork_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    return context


def run_ranks(function, directories, on_separate_nodes=False):
    """Call `function` in one process per entry of `directories`, its working directory.

    The processes get the variables of an external launcher, so Lightning starts no others. Each
    writes its output to `rank-N.log`, and has its own `tmp` directory if `on_separate_nodes`.
    """
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        _, free_port = listener.getsockname()
    cluster_variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    processes = []
    for rank, directory in enumerate(directories):
        variables = cluster_variables | {"LOCAL_RANK": str(rank)}
        if on_separate_nodes:
            (temporary_directory := directory / "tmp").mkdir(parents=True)
            variables |= {"LOCAL_RANK": "0", "NODE_RANK": str(rank)}
            variables["TMPDIR"] = str(temporary_directory)
        arguments = function, rank, directory, variables
        processes.append(get_fork_context().Process(target=_run_rank, args=arguments))
        processes[-1].start()
    exit_codes = _wait_for_processes(processes)
    logs = [path.read_text() for x in set(directories) for path in x.glob("rank-*.log")]
    assert not any(exit_codes), f"Exit codes {exit_codes}:\n" + "\n".join(logs)


def initialize_rank(rank):
    """Configure this process as `conftest.py` does, and append its output to `rank-N.log`."""
    gc.set_threshold(100_000)
    gc.freeze()
    install_stage_patches()
    with Path(f"rank-{rank}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _run_rank(function, rank, directory, variables):
    os.chdir(directory)
    os.environ.update(variables)
    tempfile.tempdir = None  # The server has cached it.
    initialize_rank(rank)
    function()
    # Gloo may abort a process that exits while its peer is still communicating.
    torch.distributed.barrier()
    gc.collect()
    torch.distributed.destroy_process_group()


def _wait_for_processes(processes):
    """Return the exit codes. After a failure or the timeout, kill the remaining processes."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        while running := [process.sentinel for process in processes if process.is_alive()]:
            if time.monotonic() > deadline or any(process.exitcode for process in processes):
                break
            wait(running, timeout=1)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [process.exitcode for process in processes]
