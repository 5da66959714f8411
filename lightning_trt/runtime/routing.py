"""Route a call of a deployed module to the runner that supports its arguments."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_trt.artifact import arrays, images
from lightning_trt.artifact.arrays import Tensor
from lightning_trt.artifact.binding import ArgumentMismatchError, Binding, bind_argument_names
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shapes import find_empty_batch_substitutes
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.runner import Runner, wrap_error
from lightning_trt.runtime.signatures import SignatureCache, compute_call_signature

# The runner of a call, and the call's tensors by input name.
_Route = tuple[Runner, dict[str, Tensor]]

REJECTION_ADVICE = (
    " Call the module as it was exported, or export it again for this call. "
    "`lightning-trt build --shapes` changes the profile of a dynamic dimension, and "
    "`shapes=` at export makes a fixed one dynamic."
)

_log = logging.getLogger(__name__)


class LoadedModule:
    """One deployed module. A call runs on the partition that was exported for its arguments."""

    def __init__(
        self, path: str, runners: Sequence[Runner], partitions: Sequence[Partition] = ()
    ) -> None:
        """`partitions` overrides those of `runners` for binding the arguments of a call."""
        self.path = path
        self.runners = tuple(runners)
        self._partitions = tuple(partitions) or tuple(runner.partition for runner in runners)
        self._has_warned = False
        # The runner for each call signature, and the input names of the call's tensors in order.
        self._route_cache: SignatureCache[tuple[Runner, list[str]]] = SignatureCache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        runner, tensors = self.route_call(args, kwargs)
        return runner.partition.result_structure.fill_tensors(tensors | runner(tensors))

    def route_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Route:
        """Return the runner for a call, and the call's tensors by input name."""
        try:
            signature, tensors = compute_call_signature(args, kwargs)
            if cached := self._route_cache.get(signature):
                return cached[0], dict(zip(cached[1], tensors, strict=True))
            runner, inputs = self._select_runner(args, kwargs)
        except LightningTRTError:
            raise
        except Exception as error:  # For example from a nested tensor, which has no shape.
            raise wrap_error(self._partitions[0].name, error) from error
        names = {id(tensor): name for name, tensor in inputs.items()}
        # An array that was not bound by identity may have been matched by value: do not cache it.
        if signature and len(inputs) == len(tensors) and names.keys() == set(map(id, tensors)):
            self._route_cache.add_entry(signature, (runner, [names[id(t)] for t in tensors]))
        return runner, inputs

    def _select_runner(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Route:
        matches = []
        rejections = []
        for runner, partition in zip(self.runners, self._partitions, strict=True):
            try:
                binding = Binding(partition, args, kwargs)
                shapes = {name: arrays.get_shape(x) for name, x in binding.tensors.items()}
                rejection = runner.partition.explain_rejection(shapes)
                if rejection and not find_empty_batch_substitutes(runner.partition, shapes):
                    raise ArgumentMismatchError(rejection)
                priority = binding.omitted_count, partition.is_added_by_test
                matches.append((priority, binding, runner))
            except ArgumentMismatchError as mismatch:
                rejections.append(f"{partition.name!r}: {mismatch}")
        if not matches:
            raise LightningTRTError(f"Cannot run {'; nor '.join(rejections)}.{REJECTION_ADVICE}")
        best_priority, binding, runner = min(matches, key=lambda match: match[0])
        selected = runner.partition
        tied = [other.partition for priority, _, other in matches if priority == best_priority]
        for other in tied:
            # Guessing a constant would silently compute a different function.
            if binding.assumed_constants and other.arguments != selected.arguments:
                raise LightningTRTError(
                    f"The call matches both {selected.name!r} and {other.name!r}. "
                    f"Pass all of {list(selected.arguments)} to select one."
                )
        if binding.assumed_constants and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The call of %r omits %s, and so gets the exported values, which may not be the "
                "defaults of `forward`. Pass them, or export again to store the defaults.",
                selected.name,
                binding.assumed_constants,
            )
        return runner, binding.tensors


class LoadedDetector(LoadedModule):
    """A detector, which takes a list of images of any length and returns a dict for each."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        partition = self._partitions[0]
        (name,) = partition.arguments
        try:
            named_args = bind_argument_names(partition, args, kwargs)
        except ArgumentMismatchError:
            named_args = {}
        if name not in named_args or named_args.get("targets") is not None:
            raise LightningTRTError(f"This detector takes `{name}`. Leave out any targets.")
        assert partition.resizing is not None
        max_batch_size = max(other.inputs[0].max[0] for other in self._partitions)
        run_batch = super().__call__
        image_list = self._import_images(name, named_args[name])
        batches = images.make_padded_batches(image_list, partition.resizing, max_batch_size)
        results = (run_batch(**named_args | {name: batch}) for batch in batches)
        return [detections for result in results for detections in images.trim_detections(result)]

    def _import_images(self, name: str, value: Any) -> Any:
        """Return the argument `name` with its device arrays in a form that can be padded."""
        import_arrays = self.runners[0].import_device_arrays
        if arrays.is_device_array(value):
            return import_arrays({name: value})[name]
        if isinstance(value, list | tuple) and any(map(arrays.is_device_array, value)):
            return list(import_arrays({f"{name}[{i}]": x for i, x in enumerate(value)}).values())
        return value


def group_runners(runners: Sequence[Runner]) -> dict[str, LoadedModule]:
    """Return the modules that `runners` implement, by path."""
    modules = {}
    for path in dict.fromkeys(runner.partition.module for runner in runners):
        module_runners = [runner for runner in runners if runner.partition.module == path]
        module_type = LoadedDetector if module_runners[0].partition.resizing else LoadedModule
        modules[path] = module_type(path, module_runners)
    return modules
