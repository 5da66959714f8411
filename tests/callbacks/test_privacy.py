"""Stored files contain no user strings or samples, and constant arguments are still checked."""

import pickle
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from tests.harness import Task, compute_relative_error, fit_model, make_trainer


class ModeNet(nn.Module):
    """Reads `mode`, and returns `name` without reading it."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, batch, name, mode):
        return {"y": self.layer(batch["x"]) * (2 if mode == "double" else 1), "name": name}


def make_named_batch(index, mode="double"):
    name = f"/private/{index}.nii"
    metadata = {"crops": [name] * 2, "array": np.array([name]), "by_name": {name: 1}}
    return {"x": torch.randn(4, 16), "ids": [77_000_123 + index] * 4, **metadata}, name, mode


@pytest.mark.reference
def test_names_and_ids_are_not_stored_and_accept_any_value():
    run = fit_model(ModeNet(), list(map(make_named_batch, range(3))), [make_named_batch(9)])
    run.trainer.save_checkpoint("export/saved.ckpt")
    results = run.assert_matches_simulation([make_named_batch(20), make_named_batch(21)])
    assert [result["name"] for result in results] == ["/private/20.nii", "/private/21.nii"]
    assert len(run.manifest.partitions) == 1
    for path in Path("export").iterdir():
        assert b"private" not in path.read_bytes() and b"double" not in path.read_bytes()
    assert "77000" not in repr(torch.load("export/saved.ckpt")["lightning_trt"])

    # The export recovers the value of `mode` from the constants in the model's code.
    export = TRTExportCallback("restored")
    export.export(make_trainer(QATCallback(), export), Task(ModeNet()), "export/saved.ckpt")
    batch = make_named_batch(30)
    loaded = lightning_trt.load("restored")
    assert compute_relative_error(loaded(*batch), run.task.net(*batch)) < 0.03
    with pytest.raises(LightningTRTError, match="mode was exported with another value"):
        loaded(*make_named_batch(30, "single"))


class Ward(Enum):
    CARDIOLOGY = 1
    ONCOLOGY = 2


class SettingsNet(ModeNet):
    def forward(self, batch):
        settings = batch["settings"]
        y = self.layer(batch["x"]) * (settings["scale"] if isinstance(settings, dict) else 1)
        return y.clamp(max=1000) if batch["clips"] is True else y


def make_patient_batch(index):
    """Every private number contains the digits 7700."""
    record = {
        "x": torch.randn(4, 16),
        "clips": True,
        "settings": {"scale": 2.5, "age": 77_003.25},
        "id": 77_000_123 + index,
        "smokes": bool(index),
        "ward": Ward.ONCOLOGY,
        "by_id": {77_000_123 + index: 1, f"p77000{index}": 2},
        "hospital": torch.full((4, 4), 77_004.0),
    }
    return (record,)


def test_unread_values_are_not_stored_even_if_constant():
    train_batches = [make_patient_batch(0)] * 2
    run = fit_model(SettingsNet(), train_batches, [make_patient_batch(0), make_patient_batch(1)])
    run.trainer.save_checkpoint("saved.ckpt")
    stored = torch.load("saved.ckpt")["lightning_trt"]
    unpickled = pickle.loads(pickle.dumps(run.qat)).controller.run_state.to_dict(resumable=True)
    assert "7700" not in repr([stored, unpickled, run.export.report])
    assert "7700" not in Path("export/manifest.json").read_text()
    (partition,) = run.manifest.partitions
    for arguments in (partition.arguments, *(call["arguments"] for call in stored["calls"])):
        items = dict(arguments["batch"]["dict"])
        ignored_keys = {key for key, tree in items.items() if "ignored" in tree}
        assert ignored_keys == {"id", "smokes", "ward", "by_id"}
        assert items["clips"] == {"constant": True}
        assert dict(items["settings"]["dict"])["scale"] == {"constant": 2.5}


def test_string_list_read_by_forward_is_checked_or_causes_fallback():
    class FlippingNet(ModeNet):
        def forward(self, x, sides):
            return self.layer(x.flip(1) if "left" in sides else x)

    x = torch.randn(4, 16)
    fit_model(FlippingNet(), [(x, ["right"] * 4)] * 2)
    with pytest.raises(LightningTRTError, match=r"sides\[0\] was exported with another"):
        lightning_trt.load("export")(x, ["left"] * 4)
    run = fit_model(FlippingNet(), [(x, [f"side {index}"] * 4) for index in range(9)])
    assert "a new Python value in every call" in run.manifest.fallback_modules["net"]
