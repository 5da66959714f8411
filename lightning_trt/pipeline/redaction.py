"""Find the argument values that a model does not read, so that a checkpoint can omit them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from lightning_trt.capture.call_log import CallLog
from lightning_trt.capture.calls import Call, TensorSignature
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.tensor_statistics import generate_tensor
from lightning_trt.capture.tracer import trace_call
from lightning_trt.export import constants

T = TypeVar("T")


@dataclass
class TensorReads:
    """The names of the input tensors whose values a model computes with."""

    names: set[str] = field(default_factory=set)
    traced_signatures: set[TensorSignature] = field(default_factory=set)

    def trace_calls(self, modules: Modules, calls: Sequence[Call]) -> None:
        """Trace one of `calls` for each new tensor signature that has an unclassified tensor."""
        for call in calls:
            names = call.tensor_names
            if len(call.named_tensors) == 1:
                self.names.update(names)
            if call.tensor_signature in self.traced_signatures or self.names.issuperset(names):
                continue
            with suppress(Exception):  # The model rejects this call in eval mode.
                inputs = zip(names, trace_call(modules, call).root.inputs, strict=True)
                self.names.update(name for name, value in inputs if value.consumers)
                self.traced_signatures.add(call.tensor_signature)

    def select_items(self, values: Mapping[str, T]) -> dict[str, T]:
        """Return the items of `values` whose key names a tensor that is read."""
        return {name: value for name, value in values.items() if name in self.names}


def redact_constants(modules: Modules, call_log: CallLog, examples: Sequence[Call]) -> None:
    """Mark the unread constants of the calls in `call_log`. Each variant is run only once."""
    for variant in call_log.iterate_unredacted():
        if variant.path not in modules:
            continue
        key = variant.tensor_signature, variant.shapes
        matches = (call for call in examples if (call.tensor_signature, call.shapes) == key)
        example = next(matches, None) or variant.map_tensors(generate_tensor)
        with suppress(Exception):  # A call that fails is stored without any of its constants.
            call = variant.replace_tensors(example.tensors)
            redacted = constants.mask_unread_constants(modules, call)
            call_log.add_redacted(redacted.replace_tensors(variant.tensors))
