"""The errors of a graph's outputs against the simulation and float."""

from dataclasses import replace

import pytest
import torch

from lightning_trt.verify.output_error import is_within_tolerance, measure_errors
from tests.artifact import graphs


@pytest.mark.parametrize("ragged_axis", [None, 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("shape", [(4, 2, 3), (4, 3, 2), (4, 6), (4, 2, 3, 1)])
def test_output_with_equal_elements_passes_only_with_expected_shape(shape, dtype, ragged_axis):
    partition = graphs.make_partition(graphs.make_block())
    spec = replace(partition.outputs[0], ragged_axis=ragged_axis)
    partition = replace(partition, outputs=(spec,))
    expected = torch.arange(24, dtype=dtype).reshape(4, 2, 3)
    (errors,) = measure_errors(partition, [expected.reshape(shape)], [expected], [expected])
    assert is_within_tolerance(errors) == (shape == expected.shape)
