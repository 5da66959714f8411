"""Measure the output error of whole quantization states, by running the model under each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from lightning_trt.calibration.sensitivity import compute_signal_norm, select_predictions
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.structure import flatten_value
from lightning_trt.simulation.replay import replay_calls
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState


def compute_output_error(actual: Any, expected: Any) -> Tensor:
    """Return the squared error relative to the variance of `expected`, averaged over its tensors.

    A tensor that is missing or has another shape, as after a threshold, has the error 1. Values
    that are masked with infinity are skipped. An output without float tensors, such as class
    indices, has the fraction of its values that differ.
    """
    errors = []
    select = select_predictions if select_predictions(expected) else _select_nonempty_tensors
    for x, y in zip_longest(select(actual), select(expected)):
        if x is None or y is None or x.shape != y.shape:
            errors.append((y if x is None else x).new_ones((), dtype=torch.float32))
        elif not y.is_floating_point():
            errors.append((x != y).float().mean())
        else:
            errors.append(((x - y).where(y.isfinite(), 0) / compute_signal_norm(y)).square().sum())
    return torch.stack(errors).mean() if errors else torch.zeros(())


def _select_nonempty_tensors(output: Any) -> list[Tensor]:
    return [x for x in flatten_value(output)[0] if x.numel()]


def measure_output_errors(
    modules: Modules,
    reference: Simulation,
    states: Sequence[QuantizationState],
    calls: Iterable[Call],
) -> list[float]:
    """Return the mean output error of each of `states` on `calls`, relative to `reference`."""

    def collect_outputs(simulation: Simulation, call: Call) -> list[Any]:
        outputs: list[Any] = []
        replay_calls(
            modules, simulation, [call], runner=lambda c, m: outputs.append(c.run_module(m))
        )
        return outputs

    sums = [0.0] * len(states)
    call_count = 0
    for call in calls:
        call_count += 1
        expected = collect_outputs(reference, call)
        for index, state in enumerate(states):
            error = compute_output_error(collect_outputs(Simulation(state), call), expected)
            sums[index] += float(error.nan_to_num(torch.inf))
    return [total / call_count for total in sums]
