"""Arrays with `__cuda_array_interface__`. `test_runner.py` has the contract of all array kinds."""

import importlib.util
import itertools
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_trt
from lightning_trt.artifact import images
from lightning_trt.artifact.indices import IndexUse
from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.tensorrt import array_interface, memory_pool, ptx
from tests.artifact import graphs
from tests.fakes import cuda_driver
from tests.fakes.device_arrays import ForeignArray, to_fake_device

NEGATE = "(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"
SUBTRACT = "(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Sub(a, b) }"
X = np.arange(6, dtype="float32").reshape(2, 3)
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
PYCUDA_CONTEXT = 77


def load_engine(text=NEGATE, rejects=(), **fields):
    path, partition = graphs.save_model(Path("work"), graphs.make_model(text), **fields)
    inputs = tuple(replace(spec, rejects=rejects) for spec in partition.inputs)
    saved_model = path, replace(partition, inputs=inputs)
    backend = select_backend("tensorrt", use_cuda=True)
    return lightning_trt.load(graphs.publish_export("out", saved_model, backend=backend))


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def to_device(request):
    """A function that copies an array to the fake or the real GPU, as a `DeviceArray`."""
    if request.param == "fake":
        request.getfixturevalue("gpu")
    pool = memory_pool.MemoryPool(0)

    def copy_to_device(array):
        if request.param == "fake":
            foreign = to_fake_device(array)
        else:
            data = torch.frombuffer(bytearray(array.tobytes()), dtype=torch.uint8).cuda()
            foreign = ForeignArray(data, shape=array.shape, typestr=array.dtype.str)
        return array_interface.import_arrays({"x": foreign}, pool)["x"]

    return copy_to_device


@pytest.mark.parametrize(
    "entries", [{}, {"strides": None}, {"version": 2, "strides": None, "mask": None}]
)
def test_input_is_read_in_place_and_output_stays_on_device(gpu, entries):
    model = load_engine(rejects=("nan", "inf"))
    x = to_fake_device(X, **entries)
    x._entries["data"] = (x.storage.ctypes.data, True)
    y = model(x)
    assert gpu.tensor_addresses == {"x": x.storage.ctypes.data, "y": y.address}
    assert gpu.host_transfer_bytes == 1  # The flag of the check for NaN.
    assert y.__cuda_array_interface__ == {
        "version": 3,
        "shape": (2, 3),
        "typestr": "<f4",
        "data": (y.address, False),
        "strides": None,
        "stream": None,
    }
    np.testing.assert_array_equal(model(y), X)
    np.testing.assert_array_equal(x.storage, X)


@pytest.mark.parametrize("context", [cuda_driver.PRIMARY_CONTEXT, PYCUDA_CONTEXT])
@pytest.mark.parametrize("handle", [None, 1, 2, "created"])
def test_call_waits_for_pending_work_in_stream_and_restores_context(gpu, context, handle):
    gpu.context_stack.append(context)
    model = load_engine()
    handle = cuda_driver.Stream().handle if handle == "created" else handle
    for value in range(5):  # The later calls replay a CUDA graph.
        x = to_fake_device(X, context, stream=handle)
        cuda_driver.get_stream(handle or 1)._enqueue_task(lambda x=x, v=value: x.storage.fill(v))
        y = model(x)
        x.storage.fill(np.nan)  # The engine has finished with it.
        assert np.asarray(y).tolist() == [[-value] * 3] * 2
    assert (gpu.replay_count, gpu.context_stack) == (2, [context])


def test_outputs_survive_later_calls_and_engine_then_memory_is_freed(gpu):
    model = load_engine()
    x = to_fake_device(X)
    input_reference = weakref.ref(x)
    outputs = [model(x), *(model(to_fake_device(X + i)) for i in range(1, 6))]
    row = model(x)[1]
    del x
    assert input_reference() is None
    model(outputs[0])
    allocation_count = gpu.allocation_count
    for _ in range(3):
        model(outputs[0])
    assert gpu.allocation_count == allocation_count
    del model
    np.testing.assert_array_equal(outputs, [-X - i for i in range(6)])
    del outputs
    assert row.tolist() == [-3, -4, -5]
    del row
    assert (gpu.live_resources, gpu.context_depth) == ({}, 0)


def test_pool_cache_is_bounded_while_sizes_grow(gpu, monkeypatch):
    monkeypatch.setattr(memory_pool, "_MAX_CACHED_BYTES", 100_000)
    pool = memory_pool.MemoryPool(0)
    for size in range(1000, 100_000, 1000):
        assert gpu.live_resources[pool.allocate_block(size).address].size >= size
        assert sum(allocation.size for allocation in gpu.live_resources.values()) < 230_000
    assert gpu.allocation_count < 30


def test_numpy_arguments_are_uploaded_and_torch_arguments_are_rejected(gpu):
    model = load_engine(SUBTRACT)
    y = model(np.ones((3, 2)).T, b=to_fake_device(X))
    assert hasattr(y, "__cuda_array_interface__") and y.tolist() == (1 - X).tolist()
    assert isinstance(model(X, X), np.ndarray)
    with pytest.raises(LightningTRTError, match=r"\['b'\] are device arrays among torch tensors"):
        model(torch.ones(2, 3), to_fake_device(X))


@pytest.mark.parametrize(
    ("entries", "attributes", "message"),
    [
        ({"mask": X}, {}, "'x' has a mask"),
        ({"version": 4}, {}, "'x' has version 4"),
        ({"typestr": ">f4"}, {}, "'x' has the type '>f4'"),
        ({"typestr": "|u1"}, {}, "'x' is uint8. Convert it to float32"),
        ({"strides": (12, 2)}, {}, "'x' is not aligned to its 4-byte elements"),
        ({"strides": (4,)}, {}, "'x' has 1 strides for 2 axes"),
        ({"shape": (9, 3)}, {}, r"'x' has shape \[9, 3\], outside"),
        ({"data": (X.ctypes.data, False)}, {}, "which is not CUDA memory"),
        ({}, {"device": 1}, "is on CUDA device 1, but the engine is on device 0"),
        ({}, {"is_accessible": False}, "import `pycuda.autoprimaryctx` instead"),
    ],
)
def test_unreadable_array_raises_before_engine_runs(gpu, entries, attributes, message):
    model = load_engine()
    model(to_fake_device(X))  # Fills the signature caches, which must not admit the next call.
    x = to_fake_device(X, **entries)
    vars(x.allocation).update(attributes)
    with pytest.raises(LightningTRTError, match=message):
        model(x)
    assert (gpu.execution_count, gpu.context_depth) == (1, 0)


def test_managed_memory_of_another_device_is_accepted(gpu):
    x = to_fake_device(X)
    vars(x.allocation).update(device=1, is_managed=True)
    np.testing.assert_array_equal(load_engine()(x), -X)


def test_cpu_backend_rejects_device_array(gpu):
    graphs.publish_export("out", graphs.save_model(Path("work"), graphs.make_model(NEGATE)))
    with pytest.raises(LightningTRTError, match=r"\['x'\] are in CUDA memory.*runs on the CPU"):
        lightning_trt.load("out", "onnxruntime")(to_fake_device(X))


def test_invalid_value_raises_as_for_host_array(gpu):
    text = "(float[n, 3] x, int64[n] i) => (float[n, 3] y) { y = Gather(x, i) }"
    model = load_engine(text, ("nan",), indices=(IndexUse("i", "x_0", False, ((None, None, 1),)),))
    indices = to_fake_device(np.array([1, 0], "int32"))
    np.testing.assert_array_equal(model(to_fake_device(X), indices), X[::-1])
    with pytest.raises(LightningTRTError, match="input 'x' holds NaN"):
        model(to_fake_device(np.where(X == 5, np.nan, X)), indices)
    with pytest.raises(LightningTRTError, match=r"'i' holds the index 2 at \[1\]"):
        model(X, to_fake_device(np.array([0, 2])))
    assert gpu.execution_count == 1


def test_detector_pads_and_trims_on_device(gpu):
    text = """(float[n, 1, h, w] pixels, int32[n, 4] sizes) => (float[n, 1, h, w] y, int32[n] count)
    { y = Neg(pixels)  count = Gather<axis = 1>(sizes, zero) }"""
    proto = graphs.make_model(text, zero=np.int64(0))
    tensors = {name: {"tensor": name} for name in ("pixels", "sizes", "y", "count")}
    saved_model = graphs.save_model(
        Path("work"),
        proto,
        arguments={"images": {"dict": [[name, tensors[name]] for name in ("pixels", "sizes")]}},
        result={"dict": [[name, tensors[name]] for name in ("y", "count")]},
        resizing=images.ResizeOptions(4, 4, 1, (4, 4)),
    )
    backend = select_backend("tensorrt", use_cuda=True)
    model = lightning_trt.load(graphs.publish_export("out", saved_model, backend=backend))
    for inputs in [X[None], X.T[None] + 1], np.stack([X[None]] * 5):
        device_inputs = list(map(to_fake_device, inputs))
        results = model(device_inputs if isinstance(inputs, list) else to_fake_device(inputs))
        assert [x["y"].tolist() for x in results] == [x["y"].tolist() for x in model(inputs)]
        assert all(hasattr(x["y"], "__cuda_array_interface__") for x in results)
    with pytest.raises(LightningTRTError, match="all device arrays"):
        model([X[None], to_fake_device(X[None])])


def test_copy_kernel_converts_like_numpy(to_device):
    floats = np.array([0, -1.5, 1 / 3, 2049, 1e-7, 7e4, np.inf, np.nan])
    integers = np.array([0, 1, -1, 127, -128, 255, 70_000, -(2**40)])
    integer_dtypes = [dtype for dtype in ptx.DTYPES if dtype not in FLOAT_DTYPES]
    for values, dtypes in (floats, FLOAT_DTYPES), (integers, integer_dtypes):
        for source, target in itertools.product(dtypes, repeat=2):
            if values is floats or np.can_cast(source, target):
                with np.errstate(over="ignore"):
                    x = values.astype(source)
                    expected = x.astype(target)
                actual = np.asarray(to_device(x).copy_as(target))
                assert actual.dtype == target
                np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


def test_copy_kernel_follows_strides(to_device):
    x = np.arange(2 * 3 * 5 * 20, dtype="int32").reshape(2, 3, 5, 20)
    array = to_device(x)
    for key in np.s_[:, 1:], np.s_[::-1, :, ::2, ::-3], np.s_[1, 2, 3, 4], np.s_[:, -1], np.s_[:0]:
        np.testing.assert_array_equal(array[key], x[key])
    transposed = replace(array, shape=x.T.shape, strides=x.T.strides)
    np.testing.assert_array_equal(transposed, x.T)
    array[:, 1:] = array[0, 0, 0]
    x[:, 1:] = x[0, 0, 0]
    np.testing.assert_array_equal(array, x)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_check_kernel_finds_only_rejected_values(to_device, dtype):
    for value, rejects in itertools.product(("1", "nan", "-inf"), [("nan",), ("inf",)]):
        x = np.zeros(300, dtype)
        x[-1] = float(value)
        assert to_device(x).has_invalid_values(rejects, None) == (value.lstrip("-") in rejects)
    bounds = np.array([[[0, -2]], [[3, 1]]])
    for row, is_invalid in ([3.5, -2.5], False), ([4, 0], True), ([0, -3], True), ([0, 2], True):
        array = to_device(np.array([[-0.5, 1], row], dtype))
        assert array.has_invalid_values((), bounds) == is_invalid


def test_every_kernel_assembles():
    triton = importlib.util.find_spec("triton") or pytest.skip("needs Triton's copy of ptxas")
    kernels = [
        ptx.generate_copy_kernel(0, *pair) for pair in itertools.product(FLOAT_DTYPES, repeat=2)
    ]
    for dtype in ptx.DTYPES:
        kernels += [ptx.generate_copy_kernel(3, dtype, dtype)]
        kernels += [ptx.generate_check_kernel(1, dtype, ("nan", "inf"), True)]
    entries_by_header = {}
    for index, kernel in enumerate(kernels):
        header, _, entry = kernel.partition(f".visible .entry {ptx.KERNEL_NAME}")
        entries_by_header.setdefault(header, []).append(f".visible .entry kernel{index}{entry}")
    for header, entries in entries_by_header.items():
        Path("kernels.ptx").write_text(header + "".join(entries))
        assembler = Path(triton.origin).parent / "backends/nvidia/bin/ptxas"
        subprocess.run([assembler, "-arch=sm_87", "-O0", "-Werror", "kernels.ptx"], check=True)


LIBRARY_SCRIPTS = {
    "cupy": """
import cupy
cupy.cuda.Stream(non_blocking=True).use()
x = cupy.asarray(host) * 2
read_output = lambda y: cupy.asarray(y).get()
""",
    "numba": """
import numba.cuda
x = numba.cuda.to_device(host * 2, stream=numba.cuda.stream())
read_output = lambda y: numba.cuda.as_cuda_array(y).copy_to_host()
""",
    **{
        f"pycuda.{name}": f"""
import pycuda.{name}
from pycuda import gpuarray
x = gpuarray.to_gpu(host * 2)
read_output = lambda y: gpuarray.GPUArray(y.shape, y.dtype, gpudata=y.address, base=y).get()
"""
        for name in ("autoinit", "autoprimaryctx")
    },
}


@pytest.mark.gpu
@pytest.mark.parametrize("library", LIBRARY_SCRIPTS)
def test_real_library_exchanges_arrays_without_torch(library):
    for package in "tensorrt", library.partition(".")[0]:
        importlib.util.find_spec(package) or pytest.skip(f"needs {package}")
    load_engine(rejects=("nan", "inf"))
    script = f"""
import sys, numpy, lightning_trt
host = numpy.arange(12.0).reshape(4, 3)
{LIBRARY_SCRIPTS[library]}
model = lightning_trt.load("out")
assert all((read_output(y) == -2 * host[1:]).all() for y in [model(x[1:]) for _ in range(5)])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
