"""DDP on two CPU ranks."""

import json
import os
import socket
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy

from lightning_trt.calibration.ranks import Ranks
from tests.callbacks import two_nodes, two_ranks
from tests.processes import get_fork_context, run_ranks


def read_results(name):
    return [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in (0, 1)]


def run_with_spawn_launcher():
    # Like "spawn", "forkserver" pickles the Trainer. Lightning rejects it once CUDA is in use.
    start_method = "spawn" if torch.cuda.is_initialized() else get_fork_context().get_start_method()
    with mock.patch.dict(os.environ):
        two_ranks.run_fit_and_test(
            DDPStrategy(start_method=start_method, find_unused_parameters=True)
        )


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_share_scales_and_all_test_on_engine(strategy, capsys):
    if strategy == "ddp":
        run_ranks(two_ranks.run_fit_and_test, [Path.cwd()] * 2)
    else:
        run_with_spawn_launcher()
    rank_0, rank_1 = read_results("fit")
    assert rank_0["scales"] == rank_1["scales"] and rank_0["ranges"] == rank_1["ranges"]
    # Only rank 1 has values this large, and only it takes the `dark` branch.
    stem = rank_0["ranges"]["net.stem.0"]
    assert (stem if isinstance(stem, float) else stem["range"] * max(stem["factors"])) > 25
    assert {"net.bright.a.0", "net.dark.a.0"} <= rank_0["ranges"].keys()
    assert rank_0["gather_count"] <= 10 and len(rank_0["scales"]) > 30
    assert all(call_count > 0 for call_count in read_results("engine_calls"))
    outputs = [capsys.readouterr().out, *(path.read_text() for path in Path().glob("rank-*.log"))]
    assert "".join(outputs).count("Wrote ") == 1
    assert json.loads(Path("main_process.json").read_text())["ranges"] == rank_0["ranges"]
    assert Path("export/report.html").exists()


def test_resumed_run_and_learned_scales_are_equal_on_all_ranks():
    run_ranks(two_ranks.run_resumed_and_learned, [Path.cwd()] * 2)
    uninterrupted = read_results("uninterrupted")
    assert uninterrupted == read_results("resumed") and uninterrupted[0] == uninterrupted[1]
    rank_0, rank_1 = read_results("learned")
    assert rank_0["scales"] == rank_1["scales"] and rank_0["scales"][-1] != rank_0["scales"][-2]


def test_export_failure_on_rank_zero_raises_on_all_ranks():
    run_ranks(two_ranks.run_failing_export, [Path.cwd()] * 2)
    for message in read_results("error"):
        assert "No space left" in message and "before-export" in message


def test_nodes_without_shared_directory_wait_for_slow_build():
    directories = [Path(name).absolute() for name in ("node-0", "node-1")]
    run_ranks(two_nodes.run_with_slow_builds, directories, on_separate_nodes=True)
    for directory in directories:
        results = json.loads((directory / "results.json").read_text())
        assert 0 < results["error_against_simulated"] < results["error_against_float"] / 2
        assert results["is_timeout_restored"]
    assert Path("node-0/export/report.html").exists() and not Path("node-1/export").exists()
    assert not list(Path().glob("*/*.ckpt"))


def test_gather_timeout_is_extended_only_after_long_task(monkeypatch):
    timeouts = []
    group_timeout = timedelta(seconds=30)

    def record_timeout(*_):
        timeouts.append(two_nodes.get_gloo_backend().options._timeout)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setattr(torch.distributed, "all_gather_object", record_timeout)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1, timeout=group_timeout
    )
    try:
        ranks = Ranks(0, 2)
        ranks.gather_objects(None)
        ranks.run_on_all(list)
        ranks.gather_objects(None)
    finally:
        torch.distributed.destroy_process_group()
    assert timeouts == [group_timeout, timedelta(days=1), group_timeout]
