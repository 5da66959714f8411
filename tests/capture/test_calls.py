"""Sentinel arguments, stored call logs, and the binding of recorded arguments."""

from dataclasses import dataclass, replace

import pytest
import torch

from lightning_trt.artifact.binding import Binding
from lightning_trt.capture.call_log import CallLog
from lightning_trt.capture.calls import Call
from lightning_trt.capture.sentinels import Sentinel
from lightning_trt.errors import LightningTRTError
from tests.artifact import graphs


@dataclass
class Batch:
    x: torch.Tensor

    def __post_init__(self):
        self.scale = 2


def test_sentinel_detects_a_read_of_the_attribute_path():
    sentinel = Sentinel(("file",))
    with pytest.raises(LightningTRTError, match="reads its argument `file`"):
        _ = sentinel.path
    assert sentinel.is_accessed


@pytest.mark.parametrize("key", ["arguments", "module", "positional"])
def test_stored_entry_with_a_missing_key_raises(key):
    log = CallLog()
    log.add_call(Call("", {"x": torch.ones(2)}, 1), training=False)
    (entry,) = log.dump_entries()
    del entry[key]
    with pytest.raises(KeyError, match=key):
        CallLog().load_entries([entry])


def test_dataclass_with_an_attribute_that_is_not_a_field_binds_to_its_own_export():
    batch = Batch(torch.ones(2))
    model = graphs.make_model("(float[n] batch_x) => (float[n] y) { y = Neg(batch_x) }")
    arguments = Call("", {"batch": batch}, 1).to_trees()
    partition = replace(graphs.make_partition(model), arguments=arguments)
    binding = Binding(partition, (batch,), {})
    assert binding.tensors["batch_x"] is batch.x
    assert not binding.omitted_count
