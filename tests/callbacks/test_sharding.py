"""FSDP2 on two CPU ranks. One pair of processes runs all scenarios."""

import json

import pytest

from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from lightning_trt.artifact.export_store import read_manifest
from tests.callbacks.sharded_ranks import LazyTask, run_scenarios
from tests.harness import make_trainer
from tests.processes import run_ranks


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    run_ranks(run_scenarios, [directory] * 2)
    return directory


@pytest.fixture
def rank_results(run_directory):
    return [json.loads((run_directory / f"results-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(
    "scenario", ["fit", "calibration", "distillation", "batch_norm", "fine_tuning"]
)
def test_sharded_scales_and_weights_equal_ddp(rank_results, scenario):
    rank_0, rank_1 = rank_results
    sharded = f"{scenario}_sharded"
    assert rank_0[sharded] == rank_1[sharded] == rank_0[f"{scenario}_ddp"]
    assert len(rank_0[sharded]["ranges_file"]["ranges"]) >= 5


@pytest.mark.parametrize("source", ["directory", "file"])
def test_model_on_meta_device_resumes_exactly(rank_results, source):
    for results in rank_results:
        assert results[f"resumed_from_{source}"] == results["fit_sharded"]


def test_every_rank_tests_on_exported_engine(rank_results):
    for results in rank_results:
        assert results["error_against_loaded"] == 0
        assert 0 < results["error_against_simulated"] < 0.03
        assert len(set(results["fingerprints"])) == 1 and results["is_still_sharded"]
        assert results["ranges_file_error"] == 0


def test_autograd_saves_no_unsharded_weight(rank_results):
    for results in rank_results:
        assert len(results["is_weight_saved"]) >= 5 and not any(results["is_weight_saved"])


def test_interrupted_run_keeps_ranges(rank_results):
    for results in rank_results:
        assert results["interrupted"] == {"error": "interrupted", "range_count": 6}


def test_tensor_parallelism_is_rejected(rank_results):
    for results in rank_results:
        assert "data_parallel_size=2, tensor_parallel_size=1" in results["tensor_parallel_error"]


def test_single_process_exports_distributed_checkpoint(run_directory, rank_results):
    export = TRTExportCallback("export")
    trainer = make_trainer(QATCallback(), export)
    export.export(
        trainer, LazyTask(on_meta_device=True), run_directory / "directories/step=16.ckpt"
    )
    assert read_manifest("export").fingerprint == rank_results[0]["fingerprints"][0]

    damaged_checkpoint = run_directory / "directories/step=12.ckpt"
    next(damaged_checkpoint.glob("*.distcp")).unlink()
    with pytest.raises(LightningTRTError, match="missing, truncated"):
        export.export(trainer, LazyTask(), damaged_checkpoint)
