"""The argument tree: how tensors and constants nest in a call's arguments or in a result.

`extract_tensors` makes a `Structure` from a value. Files store it as a `Tree`, which `parse_tree`
reads back.
"""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from itertools import chain, repeat
from typing import Any, Literal

from lightning_trt import opaque

# A value that is nested deeper is treated as a constant.
_MAX_DEPTH = 8
# The types of the constants that JSON can store.
PRIMITIVE_TYPES = (type(None), bool, int, float, str)

# One of:
#   {"tensor": name}  {"constant": JSON value}  {"opaque": digest}  {"ignored": true}
#   {"tuple": [tree, ...]}  {"dict": [[key, tree], ...]}
# A leaf also has "required": true if its structure `is_required`.
Tree = dict[str, Any]
# An "ignored" leaf is an argument that the module does not read, or a result that is not exported.
LeafKind = Literal["tensor", "constant", "ignored"]
# The keys, indices and attribute names that lead to an item of a nested value.
KeyPath = tuple[Any, ...]
Subtrees = Iterator[tuple[KeyPath, "Structure"]]


@dataclass(frozen=True)
class Structure:
    """A nested value without its tensors. Values with equal structures differ only in tensors."""

    kind: LeafKind | Literal["sequence", "mapping", "object"]
    cls: type | None = None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()
    # Constants are compared by this text, since not every value supports `==` and `hash`.
    text: str = ""
    # The constant itself, or a copy of a mapping or object with None for each item.
    # A tensor from `parse_tree` has its name here.
    value: Any = field(default=None, compare=False)
    # Whether the graph is wrong for a call that omits this argument.
    is_required: bool = False

    @cached_property
    def items(self) -> dict[Any, Structure]:
        return dict(zip(self.keys, self.children, strict=True))

    @property
    def tensor_names(self) -> list[str]:
        """The tensor names of a structure from `parse_tree`, in order."""
        return [leaf.value for _, leaf in self.iterate_leaves() if leaf.kind == "tensor"]

    @property
    def ignored_paths(self) -> list[KeyPath]:
        return [path for path, leaf in self.iterate_leaves() if leaf.kind == "ignored"]

    @property
    def has_constants(self) -> bool:
        """Whether there is a constant other than None. An empty container is a constant."""
        if self.children:
            return any(child.has_constants for child in self.children)
        return self.cls is not None or (self.kind == "constant" and self.value is not None)

    @property
    def has_tensors(self) -> bool:
        return next(self.iterate_tensor_paths(), None) is not None

    @property
    def _has_schema_keys(self) -> bool:
        """Whether the keys are names that code would use. Other keys may be the user's data."""
        return self.has_tensors or all(type(k) is not str or k.isidentifier() for k in self.keys)

    def rebuild_value(self, tensors: Iterable[Any]) -> Any:
        """Return the value, with its original classes, holding `tensors` in order."""
        tensors = iter(tensors)
        if self.kind == "tensor":
            return next(tensors)
        if self.kind in ("constant", "ignored"):
            return self.value
        children = [child.rebuild_value(tensors) for child in self.children]
        if self.kind == "sequence":
            assert self.cls is not None
            return getattr(self.cls, "_make", self.cls)(children)
        return copy_with_items(self.value, self.kind, zip(self.keys, children, strict=True))

    def fill_tensors(self, tensors: Mapping[str, Any], keep_digests: bool = False) -> Any:
        """Return a structure from `parse_tree` as tuples and dicts, with `tensors` by name.

        An opaque constant is None, or with `keep_digests` an `opaque.Digest`.
        """
        if self.kind == "tensor":
            return tensors[self.value]
        if self.kind == "sequence":
            return tuple([child.fill_tensors(tensors, keep_digests) for child in self.children])
        if self.kind == "mapping":
            return {key: x.fill_tensors(tensors, keep_digests) for key, x in self.items.items()}
        return self.value if keep_digests or type(self.value) is not opaque.Digest else None

    def to_tree(
        self, names: Iterator[str], include_classes: bool = False, include_strings: bool = False
    ) -> Tree:
        """Describe the value in JSON, with `names` for tensors. Checkpoints include the classes.

        What JSON cannot hold is stored as a digest, as are strings unless `include_strings`.
        """
        flags = {"required": True} if self.is_required else {}
        if self.kind == "tensor":
            return {"tensor": next(names), **flags}
        if self.kind == "ignored":
            return {"ignored": True, **flags}
        is_hidden = type(self.value) is str and not include_strings
        if self.kind == "constant" and type(self.value) in PRIMITIVE_TYPES and not is_hidden:
            return {"constant": self.value, **flags}
        if self.kind == "constant" or not (include_strings or self._has_schema_keys):
            return {"opaque": opaque.compute_digest(self.rebuild_value(()))}
        assert self.cls is not None
        children = [x.to_tree(names, include_classes, include_strings) for x in self.children]
        keys = (key if type(key) in PRIMITIVE_TYPES else str(key) for key in self.keys)
        items = [list(item) for item in zip(keys, children, strict=True)]
        tree: Tree = {"tuple": children} if self.kind == "sequence" else {"dict": items}
        if include_classes:
            tree["class"] = [self.cls.__module__, self.cls.__qualname__]
        return tree

    def get_child(self, path: KeyPath) -> Structure:
        return self.children[self.keys.index(path[0])].get_child(path[1:]) if path else self

    def walk_subtrees(self, prefix: KeyPath = ()) -> Subtrees:
        """Yield this structure and its descendants in pre-order, each with its path."""
        yield prefix, self
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.walk_subtrees((*prefix, key))

    def iterate_leaves(self, prefix: KeyPath = ()) -> Subtrees:
        subtrees = self.walk_subtrees(prefix)
        return ((path, x) for path, x in subtrees if x.kind in ("tensor", "constant", "ignored"))

    def iterate_tensor_paths(self) -> Iterator[KeyPath]:
        return (path for path, subtree in self.walk_subtrees() if subtree.kind == "tensor")

    def iterate_constants(self) -> Iterator[Any]:
        return (leaf.value for _, leaf in self.iterate_leaves() if leaf.kind != "tensor")

    def iterate_tensor_mask(self, exported: Structure) -> Iterator[bool]:
        """Yield for each tensor whether `exported`, a partition's result, includes it."""
        if self.kind == "tensor":
            yield exported.kind != "ignored"
        others = chain(exported.children, repeat(_TENSOR))
        for child, other in zip(self.children, others, strict=False):
            yield from child.iterate_tensor_mask(other)

    def iterate_constant_subtrees(self, prefix: KeyPath = ()) -> Subtrees:
        """Yield each constant with its path. A sequence without tensors counts as one constant."""
        is_indivisible = self.kind == "sequence" or not self._has_schema_keys
        if self.kind in ("constant", "ignored") or (is_indivisible and not self.has_tensors):
            yield prefix, self
            return
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.iterate_constant_subtrees((*prefix, key))

    def replace_subtrees(
        self, subtrees: Mapping[KeyPath, Structure | None], prefix: KeyPath = ()
    ) -> Structure:
        """Return the structure with `subtrees` at their paths. None deletes a mapping's item."""
        value = self.value
        children = {}
        for key, child in zip(self.keys, self.children, strict=True):
            path = (*prefix, key)
            subtree = subtrees[path] if path in subtrees else child.replace_subtrees(subtrees, path)
            if subtree is None and self.kind == "mapping":
                value = copy.copy(value)
                del value[key]
            else:
                children[key] = subtree or _make_constant(None)
        return replace(self, keys=tuple(children), children=tuple(children.values()), value=value)


_TENSOR = Structure("tensor")


def parse_tree(tree: Tree) -> Structure:
    """Return the structure that `tree` stores. Raise `ValueError` if it is malformed."""
    match tree:
        case {"tensor": str(name)}:
            leaf = Structure("tensor", value=name)
        case {"tuple": [*children]}:
            return _parse_container("sequence", tuple, dict(enumerate(children)))
        case {"dict": [*items]}:
            return _parse_container("mapping", dict, dict(items))
        case {"constant": value}:
            leaf = _make_constant(value)
        case {"opaque": digest}:
            leaf = _make_constant(opaque.Digest(digest))
        case {"ignored": _}:
            leaf = Structure("ignored")
        case _:
            raise ValueError(f"{tree!r} does not describe an argument or a result")
    return replace(leaf, is_required=bool(tree.get("required")))


def _parse_container(kind: Any, cls: type, trees: Mapping[Any, Tree]) -> Structure:
    children = tuple(map(parse_tree, trees.values()))
    is_required = any(child.is_required for child in children)
    return Structure(kind, cls, tuple(trees), children, is_required=is_required)


def extract_tensors(
    value: Any,
    tensors: list[Any],
    classify_leaf: Callable[[Any], LeafKind | None],
    ancestor_ids: tuple[int, ...] = (),
) -> Structure:
    """Append the tensors in `value` to `tensors`, and return the structure of `value`.

    `classify_leaf` returns the kind of a value that must not be traversed, and otherwise None.
    """
    if (leaf_kind := classify_leaf(value)) == "tensor":
        tensors.append(value)
        return _TENSOR
    if leaf_kind == "ignored":
        return Structure("ignored", value=value)
    if leaf_kind or id(value) in ancestor_ids or len(ancestor_ids) > _MAX_DEPTH:
        return _make_constant(value)
    ancestor_ids = (*ancestor_ids, id(value))

    def extract_children(items: Iterable[Any]) -> tuple[Structure, ...]:
        return tuple(extract_tensors(x, tensors, classify_leaf, ancestor_ids) for x in list(items))

    if isinstance(value, list | tuple):
        children = extract_children(tuple.__iter__(value) if isinstance(value, tuple) else value)
        keys = tuple(getattr(value, "_fields", range(len(children))))
        return Structure("sequence", type(value), keys, children)
    is_mapping = isinstance(value, dict | UserDict)
    if (members := value if is_mapping else get_attributes(value)) is None:
        return _make_constant(value)
    previous_count = len(tensors)
    keys = tuple(members.keys())
    children = extract_children(members.values())
    if not is_mapping and len(tensors) == previous_count:
        return _make_constant(value)
    kind: Literal["mapping", "object"] = "mapping" if is_mapping else "object"
    template = copy_with_items(value, kind, ((key, None) for key in keys))
    return Structure(kind, type(value), keys, children, value=template)


def _make_constant(value: Any) -> Structure:
    return Structure("constant", text=opaque.format_value(value), value=value)


def get_attributes(value: Any) -> dict[str, Any] | None:
    """Return the attributes of an object that may hold tensors, or None for any other value."""
    if callable(value) or isinstance(value, str):
        return None
    if hasattr(value, "__dict__"):
        return vars(value)
    if is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in fields(value)}
    return None


def copy_with_items(template: Any, kind: str, items: Iterable[tuple[Any, Any]]) -> Any:
    if isinstance(template, dict) and is_dataclass(template):
        # A dict that mirrors its items as fields, like Hugging Face's outputs, loses the items that
        # are None in `copy.copy`.
        result = type(template).__new__(type(template))
        vars(result).update(vars(template))
    else:
        result = copy.copy(template)
    for key, item in items:
        if kind == "mapping":
            result[key] = item
        elif hasattr(result, "__dict__"):
            vars(result)[key] = item
        else:
            object.__setattr__(result, key, item)
    return result
