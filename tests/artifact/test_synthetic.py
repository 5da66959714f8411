"""The synthetic inputs of reference files."""

import hashlib

import numpy as np
import pytest

from lightning_trt.artifact import synthetic
from lightning_trt.artifact.manifest import Input
from lightning_trt.artifact.synthetic import InputRecipe
from tests.artifact import graphs


def generate_array(recipe, dtype, sample_index=0):
    return recipe.generate_array(Input("x", dtype, *[recipe.shape] * 3, ()), sample_index)


def test_inputs_of_stored_references_are_stable():
    digest = hashlib.sha256()
    for dtype in ("float16", "bfloat16", "float32", "int64"):
        digest.update(
            generate_array(InputRecipe((2, 3, 5), -3, 900), dtype, 4).astype("<f8").tobytes()
        )
    digest.update(generate_array(InputRecipe((2, 7), 0, 1, mask_value=1), "bool").tobytes())
    assert digest.hexdigest()[:16] == "2357468c50b155fd"


@pytest.mark.parametrize("shape", [(), (0, 3), (40, 50)])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_values_stay_within_bounds(shape, dtype):
    values = generate_array(InputRecipe(shape, 2, 5), dtype)
    assert (values.shape, values.dtype) == (shape, dtype)
    assert ((values >= 2) & (values <= 5)).all()


@pytest.mark.parametrize(
    ("conditions", "shape"),
    [
        ((), (1, 3, 8, 8)),
        (("h % 32 == 0", "n > 1"), (2, 3, 32, 8)),
        (("h == w",), (1, 3, 8, 8)),
        (("h == w", "h % 32 == 0"), (1, 3, 64, 64)),
    ],
)
def test_shapes_are_smallest_that_satisfy_conditions(conditions, shape):
    spec = Input(
        "x", "float32", (1, 3, 1, 1), (4, 3, 64, 64), (8, 3, 96, 96), ("n", None, "h", "w")
    )
    partition = graphs.make_partition(graphs.make_block(), inputs=(spec,), conditions=conditions)
    assert synthetic.find_small_shapes(partition) == {"x": shape}


def test_value_ranges_come_from_caller_or_graph():
    text = """(float[2] x, int64[2] ids, int64[2] length, float[2] bias)
        => (int8[2] q, float[2] y) {
        q = QuantizeLinear(x, s, z)  y = Gather(table, ids)
    }"""
    proto = graphs.make_model(text, s=np.float32(2), z=np.int8(0), table=np.ones(50, "float32"))

    def get_value_ranges(**provided_ranges):
        recipes, *_ = synthetic.list_recipe_candidates(
            graphs.to_ir(proto).graph, graphs.make_partition(proto), provided_ranges
        )
        return [(recipe.low, recipe.high) for recipe in recipes.values()]

    assert get_value_ranges() == [(-254, 254), (0, 49), (1, 1), (-3, 3)]
    provided_ranges = {
        "x": (0.123456, 9.87654),
        "ids": (3, 7),
        "length": (2, 9),
        "bias": (-np.inf, 0),
    }
    assert get_value_ranges(**provided_ranges) == [(0.123, 9.88), (3, 7), (2, 9), (0, 0)]
