"""The Python code in the README, the manual and the quick start runs, and links resolve."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import lightning_trt
from tests import detectors
from tests.harness import Task, compute_relative_error, fit_model, make_image_batches, make_loader
from tests.models import Lambda, make_conv_block

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
CODE_BLOCKS = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
BATCHES = make_image_batches(4, 4)


class ImageDataModule(pl.LightningDataModule):
    def train_dataloader(self):
        return make_loader(BATCHES)

    val_dataloader = train_dataloader
    test_dataloader = train_dataloader


def forward_with_branch(self, x):
    return self.backbone(x) if x.isfinite().all() else x


def prepare_block(block, namespace):
    """Create the files and variables that `block` assumes to exist."""
    if "net.backbone" in block:
        net = Lambda(forward_with_branch, backbone=make_conv_block(3, 4))
        namespace["model"] = fit_model(net, BATCHES).task
    elif "detector" in block:
        images = detectors.make_smooth_images((40, 60), (64, 48))
        namespace |= {"pictures": images, "images": images}
        lightning_trt.quantize(detectors.make_ssd(), [images], "export", baseline=False)
    elif ".load(" in block and not Path("export").exists():
        fit_model(namespace["model"], BATCHES)
    if "float.ckpt" in block:
        torch.save({"state_dict": namespace["model"].state_dict()}, "float.ckpt")


@pytest.mark.parametrize("page_name", CODE_BLOCKS)
def test_code_blocks_run_and_match_float_model(page_name):
    task = Task(nn.Sequential(make_conv_block(3, 4)))
    images = BATCHES[0][0]
    namespace = {name: getattr(lightning_trt, name) for name in lightning_trt.__all__} | {
        "lightning_trt": lightning_trt,
        "Trainer": pl.Trainer,
        "model": task,
        "net": task.net,
        "datamodule": ImageDataModule(),
        "images": images,
        "batches": BATCHES,
    }
    for block in CODE_BLOCKS[page_name]:
        prepare_block(block, namespace)
        exec(textwrap.dedent(block), namespace)

    if page_name == "detectors.md":
        detections = namespace["detector"](namespace["images"])
        assert [x["boxes"].shape[1] for x in detections] == [4, 4]
        assert all(len(x["boxes"]) == len(x["scores"]) == len(x["labels"]) > 0 for x in detections)
        return
    expected = task.net.eval()(images)
    if page_name in ("deployment.md", "guide.md"):
        assert namespace["logits"].shape == expected.shape
        assert 0 < compute_relative_error(namespace["logits"], expected) < 0.05
    if page_name != "deployment.md":  # The others end with a test on the engine.
        assert 0 < compute_relative_error(task.results[-len(BATCHES)], expected) < 0.05


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    for page in PAGES:
        links = re.findall(r"(?<!\")\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
        for target, anchor in links:
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                assert anchor in list_anchors(path), f"{page.name} links to {target}#{anchor}"


@pytest.mark.full_pipeline
def test_quick_start_accuracy_is_within_one_point_of_float():
    variables = runpy.run_path(str(REPOSITORY / "examples/quickstart.py"), run_name="__main__")
    assert variables["int8_accuracy"] >= variables["float_accuracy"] - 0.01 > 0.95
    assert variables["int8_bytes"] < 0.3 * variables["float_bytes"]
