"""Run a model over 2 GB through the export, a TensorRT-RTX build and `load`. Linux only.

python -m benchmarks.large_file [--int8] [--blocks 32]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import lightning_trt
from benchmarks.common import print_header, print_row
from benchmarks.trainers import Classifier, make_loader, make_trainer
from lightning_trt import QATCallback, TRTExportCallback, cli

WIDTH = 2048


class FeedForwardBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def read_peak_rss_bytes():
    """Return the peak resident set size of this process, including mapped files."""
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def export_model(directory, block_count, use_int8):
    torch.manual_seed(0)
    net = nn.Sequential(*(FeedForwardBlock() for _ in range(block_count))).eval()
    inputs = torch.randn(2, 4, WIDTH)
    task = Classifier(net)
    export = TRTExportCallback(directory / "export", example_input=inputs)
    if use_int8:
        qat = QATCallback()
        trainer = make_trainer(qat, export)
        qat.calibrate(trainer, task, make_loader([(torch.randn_like(inputs),) for _ in range(2)]))
    else:
        trainer = make_trainer(export)
    export.export(trainer, task)
    with torch.no_grad():
        torch.save((inputs, net(inputs)), directory / "expected.pt")


def build_engine(directory, *_):
    cli.main(["build", str(directory / "export"), "--backend", "tensorrt_rtx"])


def verify_export(directory, *_):
    inputs, expected = torch.load(directory / "expected.pt")
    actual = lightning_trt.load(directory / "export", backend="onnxruntime")(inputs)
    assert (actual - expected).norm() < 0.05 * expected.norm()


STEPS = {"export": export_model, "build": build_engine, "load": verify_export}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        name, directory = arguments.step
        STEPS[name](Path(directory), arguments.blocks, arguments.int8)
        Path(directory, "usage").write_text(f"{read_peak_rss_bytes()} {time.process_time()}")
        return
    with torch.device("meta"):
        weight_bytes = arguments.blocks * sum(p.nbytes for p in FeedForwardBlock().parameters())
    print_header("Step", "Float weights", "File", "Peak memory", "Over the weights", "CPU time")
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--step"]
    with tempfile.TemporaryDirectory() as directory:
        for name in STEPS:
            subprocess.run([*command, name, directory], check=True, stdout=subprocess.DEVNULL)
            rss_bytes, seconds = map(float, Path(directory, "usage").read_text().split())
            onnx_paths = Path(directory).glob("export/model.onnx*")
            file_bytes = sum(path.stat().st_size for path in onnx_paths)
            sizes = (f"{size / 1e9:.2f} GB" for size in (weight_bytes, file_bytes, rss_bytes))
            print_row(f"`{name}`", *sizes, f"{rss_bytes / weight_bytes:.2f}×", f"{seconds:.0f} s")


if __name__ == "__main__":
    main()
