"""The argument parser of the commands."""

from __future__ import annotations

import argparse
import math

from lightning_trt.arguments import Shape, expand_path, expand_user, parse_shapes
from lightning_trt.artifact import build_options
from lightning_trt.build.selection import BACKENDS
from lightning_trt.cli import commands
from lightning_trt.cli.bench import run_bench

_EXAMPLE_PROFILE = "x=1x3x32x32,8x3x32x32,64x3x32x32"


def create_parser() -> argparse.ArgumentParser:
    """Return the parser. Its namespace has the function to run as `command`."""
    description = "Build, inspect, time and serve INT8 exports."
    parser = argparse.ArgumentParser(prog="lightning-trt", description=description)
    subparsers = parser.add_subparsers(required=True, metavar="{doctor,build,inspect,bench,triton}")

    device = argparse.ArgumentParser(add_help=False)
    device.add_argument("--device", type=int, default=0, help="the CUDA device (default: 0)")
    export = argparse.ArgumentParser(add_help=False)
    export.add_argument("dirpath", type=expand_path, metavar="DIR", help="an export directory")
    backend = argparse.ArgumentParser(add_help=False, parents=[export, device])
    backend.add_argument("--backend", choices=BACKENDS, default="auto")
    backend.add_argument(
        "--plugin",
        type=expand_user,
        action="append",
        default=[],
        metavar="LIBRARY",
        help="a TensorRT plugin library to load; may be repeated",
    )
    output = argparse.ArgumentParser(add_help=False)
    output.add_argument("--json", action="store_true", help="print JSON instead of text")

    doctor = subparsers.add_parser(
        "doctor", parents=[device], help="check that this machine can build and run engines"
    )
    doctor.set_defaults(command=commands.run_doctor)

    build = subparsers.add_parser("build", parents=[backend], help="build engines for this machine")
    build.add_argument(
        "--no-check", action="store_true", help="do not compare engines with their references"
    )
    _add_override_arguments(build)
    build.set_defaults(command=commands.run_build)

    inspect = subparsers.add_parser(
        "inspect", parents=[output], help="check and explain a Q/DQ ONNX file from any tool"
    )
    inspect.add_argument(
        "path", type=expand_path, metavar="PATH", help="an ONNX file or export directory"
    )
    inspect.add_argument(
        "--plugins", action="store_true", help="trust that plugins provide the custom operators"
    )
    inspect.set_defaults(command=commands.run_inspect)

    bench = subparsers.add_parser(
        "bench", parents=[backend, output], help="time an export, or estimate its speed"
    )
    bench.add_argument(
        "--seconds",
        type=_parse_seconds,
        default=2.0,
        help="time to spend on each partition (default: 2)",
    )
    bench.add_argument(
        "--allow-host-code", action="store_true", help="trust a version-compatible engine"
    )
    bench.add_argument(
        "--layers",
        action="store_true",
        help="list each kernel's time, or without a GPU its memory traffic",
    )
    bench.set_defaults(command=run_bench)

    triton = subparsers.add_parser("triton", parents=[export], help="add to a Triton repository")
    triton.add_argument(
        "repository", type=expand_path, metavar="REPOSITORY", help="the directory to add to"
    )
    triton.add_argument("--name", help="the model's name (default: its partition's, e.g. `model`)")
    triton.add_argument(
        "--onnx", action="store_true", help="serve the ONNX file on ONNX Runtime, not the engine"
    )
    triton.add_argument(
        "--force", action="store_true", help='publish an export whose verdict is "Do not ship yet"'
    )
    triton.set_defaults(command=commands.run_triton)
    return parser


def _add_override_arguments(build: argparse.ArgumentParser) -> None:
    group = build.add_argument_group(
        "overrides", "Each replaces a value of the manifest, for this build and for later ones."
    )
    group.add_argument(
        "--shapes",
        type=_parse_profile,
        action="append",
        default=[],
        metavar="INPUT=MIN,OPT,MAX",
        help=f"an input's shape profile, such as {_EXAMPLE_PROFILE}; may be repeated",
    )
    group.add_argument(
        "--workspace",
        type=_parse_size,
        metavar="SIZE",
        help="a kernel's scratch memory: 2GiB, or auto",
    )
    group.add_argument(
        "--optimization-level",
        type=int,
        choices=build_options.OPTIMIZATION_LEVELS,
        help="how long to search for kernels",
    )
    group.add_argument(
        "--version-compatible",
        action=argparse.BooleanOptionalAction,
        help="let later TensorRT versions run the engine, which then contains host code",
    )
    group.add_argument(
        "--hardware-compatibility",
        choices=build_options.HARDWARE_COMPATIBILITY_LEVELS,
        help="which other GPUs run the engine",
    )
    group.add_argument(
        "--autotune",
        action=argparse.BooleanOptionalAction,
        help="time a few lowerings on the GPU, and keep the fastest correct engine",
    )


def _parse_profile(text: str) -> tuple[str, tuple[Shape, Shape, Shape]]:
    name, _, shapes_text = text.rpartition("=")
    try:
        bounds = [[int(size) for size in shape.split("x")] for shape in shapes_text.split(",")]
        return name, parse_shapes({name: bounds if name else ()})[name]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an input's name with its smallest, optimal and largest shape, "
            f"positive and in that order, such as {_EXAMPLE_PROFILE}"
        ) from None


def _parse_size(text: str) -> str:
    try:
        build_options.DEFAULT_OPTIONS.apply_overrides({"workspace": text})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return seconds
