"""Removable instance-level method patches, which copies and pickles of the owner do not keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Takes the wrapped method, then the call's positional and keyword arguments.
Hook = Callable[[Function, Args, Kwargs], Any]


class Patch:
    """An entry in `vars(owner)` that routes the calls of the method `name` through `hook`."""

    def __init__(self, owner: Any, name: str, hook: Hook, inner: Any, restores_inner: bool) -> None:
        self.owner = owner
        self.name = name
        self.hook = hook
        self.inner = inner
        # Whether `inner` was an instance attribute too, which `remove` must then restore.
        self.restores_inner = restores_inner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.hook(self.inner, args, kwargs)

    @property
    def __wrapped__(self) -> Any:
        """The method whose parameters `inspect.signature` reports."""
        return self.inner

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)

    def remove(self) -> None:
        # If other code has wrapped this patch, it cannot be unlinked and must become a no-op.
        self.hook = _call_unhooked
        attributes = vars(self.owner)
        outer = attributes.get(self.name)
        if outer is self and self.restores_inner:
            attributes[self.name] = self.inner
        elif outer is self:
            del attributes[self.name]
        while isinstance(outer, Patch):
            if outer.inner is self:
                outer.inner = self.inner
                outer.restores_inner = self.restores_inner
            outer = outer.inner


class Patches:
    """A group of patches that are removed together. Groups may be removed in any order."""

    def __init__(self) -> None:
        self._patches: list[Patch] = []

    def add(self, owner: Any, hook: Hook, name: str = "forward", innermost: bool = False) -> None:
        """Patch the method `name` of `owner`, outside other patches unless `innermost`."""
        attributes = vars(owner)
        outer = attributes.get(name)
        if innermost and isinstance(outer, Patch):
            while isinstance(outer.inner, Patch):
                outer = outer.inner
            patch = outer.inner = Patch(owner, name, hook, outer.inner, outer.restores_inner)
            outer.restores_inner = True
        else:
            patch = Patch(owner, name, hook, getattr(owner, name), name in attributes)
            attributes[name] = patch
        self._patches.append(patch)
        if isinstance(owner, nn.Module) and name != "__getstate__":
            self.add(owner, _get_unpatched_state, "__getstate__")

    def remove(self) -> None:
        while self._patches:
            self._patches.pop().remove()

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def strip_patches(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return an object's `attributes` as they would be with all patches removed."""
    unpatched = {}
    for name, value in attributes.items():
        while isinstance(value, Patch) and value.restores_inner:
            value = value.inner
        if not isinstance(value, Patch):
            unpatched[name] = value
    return unpatched


def uses_forward_of(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether the unpatched `forward` of `module` is that of one of `classes`."""
    is_inherited = any(type(module).forward is cls.forward for cls in classes)
    return is_inherited and "forward" not in strip_patches(vars(module))


def _call_unhooked(method: Function, args: Args, kwargs: Kwargs) -> Any:
    return method(*args, **kwargs)


def _get_unpatched_state(get_state: Function, *_: Any) -> Any:
    state = get_state()
    return strip_patches(state) if isinstance(state, dict) else state
