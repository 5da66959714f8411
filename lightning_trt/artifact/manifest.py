"""The schema of manifest.json: the files of an export, and how to call its partitions."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import ConfigDict, TypeAdapter, ValidationError

from lightning_trt.arguments import Shape
from lightning_trt.artifact import conditions, trees
from lightning_trt.artifact.build_options import DEFAULT_OPTIONS, BuildOptions
from lightning_trt.artifact.condition_text import format_conditions
from lightning_trt.artifact.images import ResizeOptions
from lightning_trt.artifact.indices import IndexUse
from lightning_trt.artifact.matching import NmsOutputs
from lightning_trt.artifact.shape_profile import ShapeProfile, Shapes
from lightning_trt.artifact.targets import Requirement
from lightning_trt.artifact.trees import Structure, Tree
from lightning_trt.errors import LightningTRTError, check_format
from lightning_trt.messages import format_names

# Format 3 adds a partition's `signature` and `indices`, which a reader of format 2 would ignore.
FORMAT = 3
# Revision 0 of `Partition.requirements`, which 0.2.0 wrote, omits that of INT8 combined with FP8.
REQUIREMENTS_REVISION = 1
NON_FINITE = ("nan", "inf")
# For each axis: a fixed size, an expression over the inputs' dimension names, or None if the size
# depends on the data.
OutputShape = tuple[int | str | None, ...]

# Every key of manifest.json, by the name of its dataclass field. A field that is missing here fails
# at import, so renaming one cannot change the format.
_STORED_KEYS = {
    key: key
    for key in """
    fingerprint plugins format files build size sha256 name module arguments result inputs outputs
    conditions macs resizing architecture signature indices dtype min opt max dims rejects count
    positional defaults compute_capability tensorrt min_size max_size multiple boxes scores labels
    others input allows_negative slices offset workspace optimization_level version_compatible
    hardware_compatibility autotune batch_axis shape feeds state argument digest length_axes
    chunk_inputs history_inputs number_types
    """.split()  # noqa: SIM905
} | {
    "partitions": "parts",
    "engine_fraction": "engine_share",
    "fallback_modules": "glue",
    "requirements_revision": "needs_revision",
    "is_added_by_test": "only_if_named",
    "requirements": "needs",
    "nms_outputs": "ranked",
    "ragged_axis": "ragged",
    "batch_input": "batch_of",
    "fixed_size": "fixed",
    "fixed_point_unit": "unit",
}


@dataclass(frozen=True)
class Input:
    """An input of an ONNX file, with the shape profile of its engine."""

    name: str
    # A NumPy name, such as "float32", "int64", "bool" or "bfloat16".
    dtype: str
    min: Shape
    opt: Shape
    max: Shape
    # The name of each dynamic dimension, or None for a fixed one. Equal names mean equal sizes.
    dims: tuple[str | None, ...]
    # The values among `NON_FINITE` that the graph would silently turn into finite numbers.
    rejects: tuple[str, ...] = ()
    # If set, `dtype` is "float64", and the file takes `round(x / fixed_point_unit)` as INT64.
    fixed_point_unit: float | None = None
    # The axis that separates the samples, or None if all samples share this input.
    batch_axis: int | None = 0
    # If `forward` takes this scalar as a Python number: those of "int" and "float" that it may be.
    number_types: tuple[str, ...] = ()

    @property
    def batch_dim(self) -> str | None:
        """The name of the batch dimension, if the input has a dynamic one."""
        return self.dims[self.batch_axis] if self.dims and self.batch_axis is not None else None

    def contains_shape(self, shape: Shape) -> bool:
        sizes = zip(self.min, shape, self.max, strict=True)
        return len(shape) == len(self.min) and all(low <= n <= high for low, n, high in sizes)

    @property
    def profile_text(self) -> str:
        """The shape profile as text, such as ``[1..32, 3, 224, 224]``."""
        bounds = zip(self.min, self.max, strict=True)
        sizes = (str(low) if low == high else f"{low}..{high}" for low, high in bounds)
        return f"[{', '.join(sizes)}]"


@dataclass(frozen=True)
class Output:
    """An output of an ONNX file."""

    name: str
    dtype: str
    # The first axis whose size depends on the values in the inputs, if there is one.
    ragged_axis: int | None = None
    # The input whose batch is an axis of this output, if the samples are independent.
    batch_input: str | None = None
    # None in a manifest from a release that stored no output shapes.
    shape: OutputShape | None = None
    # The input that takes this output in the next call, if it is a part of the state.
    feeds: str | None = None


@dataclass(frozen=True)
class State:
    """The argument that the module mutates, such as a KV cache. The graph takes it as a dict."""

    argument: str
    # A hash of its classes and constants, by which `attach` selects the partition.
    digest: str
    # By input, the axis that grows with each call. It has size 0 in the first call.
    length_axes: dict[str, int]
    # The inputs whose axis 1 has the new positions, and those that have the earlier ones too.
    chunk_inputs: tuple[str, ...]
    history_inputs: tuple[str, ...]


@dataclass(frozen=True)
class Signature:
    """The parameters of a module's `forward`."""

    # The names that positional arguments bind to, in order.
    positional: tuple[str, ...]
    defaults: dict[str, Tree]

    @cached_property
    def default_structures(self) -> dict[str, Structure]:
        return {name: trees.parse_tree(tree) for name, tree in self.defaults.items()}


@dataclass(frozen=True)
class Partition:
    """One ONNX file, which computes one module for one call signature."""

    name: str
    module: str
    arguments: dict[str, Tree]
    result: Tree
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    # Python expressions over dimension names. The graph is only correct if all of them are true.
    conditions: tuple[str, ...] = ()
    macs: int = 0
    # If several partitions accept a call, one that `trainer.test` did not add is preferred.
    is_added_by_test: bool = False
    # The GPU and TensorRT versions that its quantization formats require.
    requirements: tuple[Requirement, ...] = ()
    # Set for a detector, whose only argument is a list of images and whose result is a list.
    resizing: ResizeOptions | None = None
    nms_outputs: tuple[NmsOutputs, ...] = ()
    # A digest of the module's layers, by which `attach` identifies the module.
    architecture: str = ""
    # None if format 1 or 2 exported the partition. An omitted constant then has its exported value.
    signature: Signature | None = None
    indices: tuple[IndexUse, ...] = ()
    state: State | None = None

    @property
    def state_digest(self) -> str | None:
        return self.state.digest if self.state else None

    @cached_property
    def argument_structure(self) -> Structure:
        return trees.parse_tree({"dict": list(self.arguments.items())})

    @cached_property
    def result_structure(self) -> Structure:
        return trees.parse_tree(self.result)

    @property
    def profile(self) -> ShapeProfile:
        return ShapeProfile.from_inputs({s.name: (s.min, s.opt, s.max) for s in self.inputs})

    @property
    def batch_dims(self) -> set[str]:
        """The names of the inputs' dynamic batch dimensions."""
        return {spec.batch_dim for spec in self.inputs if spec.batch_dim}

    def find_batch_axis(self, output: Output) -> int | None:
        """Return the axis of `output` that separates the samples, or None if none is known."""
        dim = next((s.batch_dim for s in self.inputs if s.name == output.batch_input), None)
        if dim is None:
            return None
        return output.shape.index(dim) if output.shape and dim in output.shape else 0

    @property
    def onnx_name(self) -> str:
        return f"{self.name}.onnx"

    @property
    def engine_name(self) -> str:
        return f"{self.name}.engine"

    @property
    def reference_name(self) -> str:
        return f"{self.name}.reference.json"

    @property
    def constant_descriptions(self) -> list[str]:
        """The primitive arguments that are fixed in the graph, such as ``probs=False``."""
        values = {name: tree.get("constant") for name, tree in self.arguments.items()}
        return [f"{name}={value!r}" for name, value in values.items() if value is not None]

    @property
    def input_description(self) -> str:
        """One line with the inputs, their shape profiles and conditions, and the constants."""
        text = ", ".join(f"{spec.name} {spec.dtype} {spec.profile_text}" for spec in self.inputs)
        if condition_texts := format_conditions(self.conditions, self.inputs):
            text += f", where {format_names(condition_texts, 3)}"
        if constants := self.constant_descriptions:
            text += f", always with {format_names(constants)}"
        return text

    def replace_profile(self, profile: ShapeProfile) -> Partition:
        low, opt, high = profile
        specs = self.inputs
        inputs = (replace(s, min=low[s.name], opt=opt[s.name], max=high[s.name]) for s in specs)
        return replace(self, inputs=tuple(inputs))

    def supports_shapes(self, shapes: Shapes) -> bool:
        """Whether the input `shapes` are within the profile and satisfy the conditions."""
        return self.explain_rejection(shapes, verbose=False) is None

    def explain_rejection(self, shapes: Shapes, verbose: bool = True) -> str | None:
        """Return why the input `shapes` are not supported, or None if they are.

        Unless `verbose`, a violated condition is returned as it is stored, which is faster.
        """
        sizes: dict[str, int] = {}
        first_inputs: dict[str, str] = {}
        for spec in self.inputs:
            if spec.name not in shapes:
                return f"input {spec.name!r} is missing"
            shape = tuple(shapes[spec.name])
            if not spec.contains_shape(shape):
                return f"input {spec.name!r} has shape {list(shape)}, outside {spec.profile_text}"
            for dim, size in zip(spec.dims, shape, strict=True):
                if dim is None:
                    continue
                first_input = first_inputs.setdefault(dim, spec.name)
                if sizes.setdefault(dim, size) != size:
                    return (
                        f"dimension {dim!r} is {sizes[dim]} in input {first_input!r} "
                        f"but {size} in input {spec.name!r}"
                    )
        for condition in self.conditions:
            if not conditions.evaluate_condition(condition, sizes):
                if not verbose:
                    return condition
                text = "".join(format_conditions([condition], self.inputs)) or condition
                actual = ", ".join(f"{s.name!r} is {list(shapes[s.name])}" for s in self.inputs)
                return f"the graph is only valid where {text}, but {actual}"
        return None


@dataclass(frozen=True)
class FileDigest:
    """The size in bytes and the hash of a file at the time it was published."""

    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json. The largest partition comes first."""

    __pydantic_config__ = ConfigDict(alias_generator=lambda name: _STORED_KEYS[name])

    fingerprint: str
    partitions: tuple[Partition, ...]
    # The fraction of the export targets' weighted multiply-accumulates that is in partitions.
    # None if work that stays in PyTorch cannot be counted.
    engine_fraction: float | None = 1.0
    # Modules whose own code stays in PyTorch, each with the reason. Empty for a full export.
    fallback_modules: dict[str, str] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    format: int = FORMAT
    # Filled in by `export_store.publish_export`.
    files: dict[str, FileDigest] = field(default_factory=dict)
    build: BuildOptions = DEFAULT_OPTIONS
    # `export_store.read_manifest` derives an earlier revision's requirements from the ONNX files.
    requirements_revision: int = REQUIREMENTS_REVISION

    # `load` exposes the manifest, so its documented field names stay readable.
    parts = property(lambda self: self.partitions)
    engine_share = property(lambda self: self.engine_fraction)
    glue = property(lambda self: self.fallback_modules)

    def to_json(self) -> str:
        # pydantic's JSON writer would turn an infinite constant argument into null.
        return json.dumps(_ADAPTER.dump_python(self, by_alias=True), indent=2) + "\n"

    @staticmethod
    def from_json(text: str | bytes, source: object = "manifest.json") -> Manifest:
        """Read and validate a manifest. Errors name it as `source`."""
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError):
            message = f"{source} is truncated or is not JSON. Copy or export the directory again."
            raise LightningTRTError(message) from None
        if not isinstance(stored, dict) or not {"format", "fingerprint"} <= stored.keys():
            message = f"{source} was not written by lightning-trt. Choose another directory."
            raise LightningTRTError(message)
        check_format(source, stored["format"], FORMAT)
        try:
            manifest = _ADAPTER.validate_python({"needs_revision": 0} | stored)
            _validate_manifest(manifest)
        except ValidationError as error:
            details = error.errors()[0]
            cause = f"{'.'.join(map(str, details['loc']))}: {details['msg']}"
        except (ValueError, TypeError, RecursionError) as error:
            cause = str(error)
        else:
            return manifest
        raise LightningTRTError(f"{source} is damaged ({cause}). Copy or export it again.")


_ADAPTER = TypeAdapter(Manifest)


def is_safe_file_name(name: str) -> bool:
    """Whether `name` is a visible file directly inside a directory, on any platform."""
    return name.isprintable() and re.fullmatch(r"(?!\.)[^/\\:]+", name) is not None


def _validate_manifest(manifest: Manifest) -> None:
    if not manifest.partitions:
        raise ValueError("`parts` is empty")
    for name in (*manifest.files, *(partition.name for partition in manifest.partitions)):
        if not is_safe_file_name(name):
            raise ValueError(f"{name!r} is not the name of a file inside the directory")
    for partition in manifest.partitions:
        _validate_inputs(partition)
        _validate_trees(partition)


def _validate_inputs(partition: Partition) -> None:
    for spec in partition.inputs:
        if not len(spec.min) == len(spec.opt) == len(spec.max) == len(spec.dims):
            raise ValueError(f"the shapes of input {spec.name!r} differ in rank")
        if spec.dims and spec.batch_axis not in (None, *range(len(spec.dims))):
            raise ValueError(f"input {spec.name!r} has no axis {spec.batch_axis} for its batch")
        if (unit := spec.fixed_point_unit) is not None and not 0 < unit < math.inf:
            raise ValueError(f"input {spec.name!r} has the unit {unit}, which is not positive")
        if not set(spec.rejects) <= set(NON_FINITE):
            raise ValueError(f"input {spec.name!r} can only reject {list(NON_FINITE)}")
    conditions.validate_conditions(partition.conditions)
    conditions.validate_conditions([use.size for use in partition.indices if use.size])
    ranks = {spec.name: len(spec.opt) for spec in partition.inputs}
    if unknown := {use.input for use in partition.indices} - ranks.keys():
        raise ValueError(f"{partition.name!r} has indices in unknown inputs {sorted(unknown)}")
    for use in partition.indices:
        if len(use.slices) != ranks[use.input]:
            raise ValueError(f"the index slices of input {use.input!r} differ from it in rank")


def _validate_trees(partition: Partition) -> None:
    defaults = partition.signature.default_structures if partition.signature else {}
    for name, default in defaults.items():
        if default.has_tensors:
            raise ValueError(f"the default of {name!r} holds a tensor")
    names = {spec.name for spec in partition.outputs}
    if unknown := {name for outputs in partition.nms_outputs for name in outputs.names} - names:
        raise ValueError(f"{partition.name!r} ranks unknown outputs {sorted(unknown)}")
    if partition.resizing and (len(partition.arguments) != 1 or not partition.inputs):
        raise ValueError(f"{partition.name!r} resizes images, but does not take one list of them")
    names.update(partition.argument_structure.tensor_names)
    if unknown := set(partition.result_structure.tensor_names) - names:
        raise ValueError(f"the result of {partition.name!r} uses unknown tensors {sorted(unknown)}")
