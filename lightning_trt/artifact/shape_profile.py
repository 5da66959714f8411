"""The shape profile: the minimum, optimal and maximum shape of each input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from lightning_trt.arguments import Shape, ShapesArgument

# Shapes by input name.
Shapes = Mapping[str, Shape]
Bound = Literal["min", "opt", "max"]


def replace_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True)
class ShapeProfile:
    """Observed, requested or exported shapes. Iteration yields `min`, `opt` and `max`."""

    min: Shapes
    opt: Shapes
    max: Shapes

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> ShapeProfile:
        return cls(shapes, shapes, shapes)

    @classmethod
    def from_inputs(cls, inputs: ShapesArgument) -> ShapeProfile:
        """Return the profile for `inputs`, which has the three shapes of each input by name."""
        return cls(*({name: x[index] for name, x in inputs.items()} for index in range(3)))

    def __iter__(self) -> Iterator[Shapes]:
        return iter((self.min, self.opt, self.max))

    def __bool__(self) -> bool:
        return bool(self.opt)

    def __or__(self, other: ShapeProfile) -> ShapeProfile:
        """Return the profile that also spans `other`, with the same optimal shapes."""
        low = {name: tuple(map(min, shape, other.min[name])) for name, shape in self.min.items()}
        high = {name: tuple(map(max, shape, other.max[name])) for name, shape in self.max.items()}
        return ShapeProfile(low, self.opt, high)

    def get_bound(self, bound: Bound) -> Shapes:
        return {"min": self.min, "opt": self.opt, "max": self.max}[bound]

    def replace_bound(self, bound: Bound, shapes: Shapes) -> ShapeProfile:
        return ShapeProfile(**vars(self) | {bound: shapes})

    def select_inputs(self, names: Iterable[str]) -> ShapeProfile:
        return ShapeProfile.from_inputs({n: (self.min[n], self.opt[n], self.max[n]) for n in names})

    def to_dict(self) -> dict[str, Shapes]:
        return {"min": dict(self.min), "opt": dict(self.opt), "max": dict(self.max)}
