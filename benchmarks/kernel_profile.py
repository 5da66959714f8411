"""Profile exported files on OpenVINO, in milliseconds per kernel type.

python -m benchmarks.kernel_profile [NAME ...] [--modelopt]
"""

import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import make_parser, print_header, print_row, select_models, suppress_stdout
from benchmarks.latency import MODELS, export_variants
from lightning_trt.build import openvino

COLUMN_BY_KERNEL_TYPE = {
    "Convolution": "Convolutions",
    "GroupConvolution": "Grouped ones",
    "FakeQuantize": "Lone quantizers",
    None: "The rest",
}


def profile_kernels(path, inputs, temporary_directory):
    """Return the milliseconds of each kernel type in `COLUMN_BY_KERNEL_TYPE`."""
    settings = openvino.SETTINGS | {"PERF_COUNT": True}
    source = openvino.apply_workarounds(path, temporary_directory)
    core = openvino.get_shared_core()
    request = core.compile_model(source, "CPU", settings).create_infer_request()
    for _ in range(200):
        request.infer([inputs.numpy()])
    milliseconds = Counter()
    for kernel in request.profiling_info:
        kernel_type = kernel.node_type if kernel.node_type in COLUMN_BY_KERNEL_TYPE else None
        milliseconds[kernel_type] += kernel.real_time.total_seconds() * 1e3
    return [milliseconds[kernel_type] for kernel_type in COLUMN_BY_KERNEL_TYPE]


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--modelopt", action="store_true", help="also run nvidia-modelopt")
    arguments = parser.parse_args()
    print_header("Model", "File", *COLUMN_BY_KERNEL_TYPE.values())
    for name, (make_model, image_size) in select_models(MODELS, arguments.names):
        with tempfile.TemporaryDirectory() as directory:
            with suppress_stdout():
                exports, inputs = export_variants(
                    make_model, image_size, 1, Path(directory), arguments.modelopt
                )
            for variant, (path, _) in exports.items():
                times = profile_kernels(path, inputs, Path(directory))
                print_row(name, variant, *(f"{time:.2f}" for time in times))
