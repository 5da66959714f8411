"""Convert calls that mutate an argument into stateful calls, and write their outputs back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lightning_trt.capture import state_trees
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.replica import open_replica
from lightning_trt.capture.stateful_calls import StatefulCall, get_first_input
from lightning_trt.export.state_plans import StatePlan, create_plan
from lightning_trt.simulation import replay

CallRunner = Callable[[Call], Any]


@dataclass(frozen=True)
class StateUpdate:
    """A module's `call` that mutates an argument, whose slots are `inputs`."""

    call: Call
    plan: StatePlan
    inputs: dict[str, Tensor]

    @property
    def state(self) -> Any:
        return self.call.arguments[self.plan.source.argument]

    def create_step(self, run: CallRunner) -> StatefulCall:
        """Return the deployed call. If the state needs an initializer, `run` runs that first."""
        inputs = self.inputs
        if (initializer := self.plan.initializer) is not None:
            inputs = inputs | run(StatefulCall.from_call(self.call, initializer, inputs))
        return self.plan.create_step(self.call, inputs)

    def run_calls(self, run: CallRunner) -> Any:
        """Pass the deployed calls to `run`, update the state, and return the module's result."""
        step = self.create_step(run)
        return step.layout.write_outputs(run(step), step.state_inputs, self.state)


class StateConverter:
    """Finds the plan for each call. Only the first call of each kind runs the float model."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._plans: dict[Any, list[StatePlan]] = defaultdict(list)
        self._stateless_keys: set[Any] = set()

    def find_update(self, call: Call) -> StateUpdate | None:
        """Return how to run `call` on engines, or None if it mutates no argument."""
        if not (candidates := state_trees.flatten_state_candidates(call.arguments)):
            return None
        trees = {name: candidates.get(name, {(): value}) for name, value in call.arguments.items()}
        nodes = ((name, *item) for name, tree in trees.items() for item in tree.items())
        key = call.path, *((name, path, _describe_node(node)) for name, path, node in nodes)
        if key in self._stateless_keys:
            return None

        def match_plan(plan: StatePlan) -> StateUpdate | None:
            argument = plan.source.argument
            inputs = plan.source.read_inputs(trees[argument], get_first_input(call, argument))
            return None if inputs is None else StateUpdate(call, plan, inputs)

        if update := next(filter(None, map(match_plan, self._plans[key])), None):
            return update
        with open_replica(self._modules, call) as replica:
            plan = create_plan(replica, call, candidates)
        if plan is None:
            self._stateless_keys.add(key)
            return None
        self._plans[key].append(plan)
        return match_plan(plan)

    def convert_calls(self, calls: Iterable[Call]) -> Iterator[Call]:
        """Yield `calls`, with the deployed calls instead of each one that mutates an argument."""
        run_in_float = partial(replay.run_call, self._modules, None)
        for call in calls:
            if isinstance(call, StatefulCall) and call.layout.after is not None:
                yield call
                continue
            call = call.to_module_call() if isinstance(call, StatefulCall) else call
            if (update := self.find_update(call)) is None:
                yield call
                continue
            if (initializer := update.plan.initializer) is not None:
                yield StatefulCall.from_call(call, initializer, update.inputs)
            yield update.create_step(run_in_float)


def _describe_node(node: Any) -> Any:
    """Return what selects a plan: a tensor's type, a flag's value, and otherwise the class."""
    if isinstance(node, Tensor):
        return node.dtype, node.ndim, node.device
    return node if isinstance(node, bool | state_trees.Container) else type(node)
