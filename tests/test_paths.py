"""A leading `~` expands to the home directory at every entry point."""

import shutil
from pathlib import Path

import pytest

from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback, load
from lightning_trt.cli.parsing import create_parser
from tests.harness import make_trainer
from tests.stored.write import BATCHES, make_task


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    directory = shutil.copytree(Path(__file__).parent / "stored/format-2", tmp_path / "home")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(directory))
    return directory


def test_library_expands_home_directory(home_directory):
    assert len(load("~/export", "onnxruntime")(*BATCHES[0])) == 4
    assert (
        QATCallback(ranges="~/ranges.json").controller.options.ranges.path.parent == home_directory
    )
    export = TRTExportCallback("~/new")
    with pytest.raises(LightningTRTError, match=f"{home_directory.name}.absent.ckpt"):
        export.export(make_trainer(QATCallback(), export), make_task(), "~/absent.ckpt")
    with pytest.raises(LightningTRTError, match=home_directory.name):
        load("~/absent")


def test_command_line_expands_home_directory(home_directory):
    arguments = create_parser().parse_args(
        ["build", "~/export", "--plugin=~/a.so", "--plugin=./b.so"]
    )
    assert (arguments.dirpath, arguments.plugin) == (
        home_directory / "export",
        [str(home_directory / "a.so"), "./b.so"],
    )
    assert create_parser().parse_args(["inspect", "~/export"]).path == home_directory / "export"
    assert (
        create_parser().parse_args(["triton", "~/export", "~/models"]).repository
        == home_directory / "models"
    )
