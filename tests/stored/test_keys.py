"""The code writes the keys of the newest stored samples, so a rename cannot change a format.

To add a key, list it in `ADDED_KEYS`. To rename or remove one, raise the file's format number, add
a migration, and store a new sample.
"""

import json
import re
from pathlib import Path

import pytest
import torch

import lightning_trt
from tests.harness import make_loader, make_trainer
from tests.models import Lambda
from tests.stages import STAGES, enable_stages
from tests.stored.manifest_3 import write_export
from tests.stored.write import FORMATS, MIXED_BATCHES, make_mixed_task, write_samples

SAMPLES = Path(__file__).parent
# The files of each kind, relative to `SAMPLES`. Their keys are pooled.
SAMPLE_FILES = {
    "checkpoint": ["format-2/trained.ckpt", "format-2/mixed/calibrated.ckpt"],
    "ranges": ["format-2/ranges.json", "format-2/mixed/ranges.json"],
    **{
        kind: [f"{sample}/export/{name}" for sample in ("format-2", "format-2/mixed", "manifest-3")]
        for kind, name in [
            ("manifest", "manifest.json"),
            ("reference", "model.reference.json"),
            ("report", "report.json"),
        ]
    },
}
ADDED_KEYS = {
    "checkpoint": [
        "ranges/sites/merge_scopes",
        "training/calibration_error",
        "training/fine_tuning",
        "training/state/activations/*/shift",
        "training/state/sites/merge_scopes",
        "validations",
    ],
    "manifest": [
        "parts/inputs/batch_axis",
        "parts/inputs/number_types",
        "parts/outputs/feeds",
        "parts/outputs/shape",
        "parts/state",
        "parts/inputs/unit",
    ],
    "report": [
        "closeness/float/worst_call_error",
        "closeness/simulated/worst_call_error",
        "coverage",
        "coverage/dropped_outputs",
        "coverage/rejected_at_batch_1",
        "coverage/rejected_calls",
        "coverage/unexported_modules",
        "metric_info",
        "training_metrics",
    ],
}


@pytest.fixture(scope="module")
def written_directory(tmp_path_factory):
    """A directory like `SAMPLES`, written by the current code."""
    directory = tmp_path_factory.mktemp("written")
    with enable_stages(*STAGES):
        write_samples(directory / "format-2")
        write_export(directory / "manifest-3")
    # Today's calibration selects fewer transforms than the sample has, so save the sample's again.
    qat = lightning_trt.QATCallback(formats=FORMATS)
    checkpoint = SAMPLES / "format-2/mixed/calibrated.ckpt"
    make_trainer(qat).test(make_mixed_task(), make_loader(MIXED_BATCHES[:1]), checkpoint)
    qat.save_ranges(directory / "format-2/mixed/ranges.json")
    return directory


def iterate_keys(value, prefix=""):
    """Yield the path of each key in `value`, such as "parts/inputs/name". Lists add no level.

    The name of any layer or quantization point becomes "*".
    """
    if isinstance(value, dict):
        for key, child in value.items():
            path = prefix + re.sub(r"^net\b.*", "*", str(key))
            yield path
            yield from iterate_keys(child, f"{path}/")
    elif isinstance(value, list | tuple):
        for child in value:
            yield from iterate_keys(child, prefix)


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_keys(directory, kind):
    paths = [directory / name for name in SAMPLE_FILES[kind]]
    if kind == "checkpoint":
        return set(iterate_keys([torch.load(path)["lightning_trt"] for path in paths]))
    keys = iterate_keys([read_json(path) for path in paths])
    # Whether a model has findings is not part of the format, so they have their own test.
    return {key for key in keys if not key.startswith("findings/")}


@pytest.mark.parametrize("kind", SAMPLE_FILES)
def test_written_keys_equal_stored_keys_plus_additions(written_directory, kind):
    stored_keys = read_keys(SAMPLES, kind)
    written_keys = read_keys(written_directory, kind)
    assert sorted(stored_keys - written_keys) == []
    assert sorted(written_keys - stored_keys) == sorted(ADDED_KEYS.get(kind, []))


def test_written_finding_keys_equal_stored_keys():
    (stored_finding,) = read_json(SAMPLES / "format-2/mixed/export/report.json")["findings"]
    net = Lambda(
        lambda self, x: self.layer(x) + 1e-6 * torch.randn(1), layer=torch.nn.Linear(16, 16)
    )
    lightning_trt.quantize(net, [torch.randn(8, 16)], "export", baseline=False)
    findings = read_json(Path("export/report.json"))["findings"]
    assert findings and all(finding.keys() == stored_finding.keys() for finding in findings)
