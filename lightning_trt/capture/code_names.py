"""Find the names that Python code references, in its bytecode or on the lines that it runs."""

from __future__ import annotations

import dis
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

PACKAGE = __name__.partition(".")[0]
# The objects of these packages are infrastructure, and refer to everything in the process.
_INFRASTRUCTURE = {
    *(PACKAGE, "lightning", "pytorch_lightning", "lightning_fabric", "torch", "numpy"),
    *("pandas", "datasets", "omegaconf", "_pytest", *sys.stdlib_module_names),
} - {"__main__", "test"}
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclass(frozen=True)
class CodeNames:
    """The names and strings in a code object and in the code objects nested in it."""

    # Attribute names and global names. An attribute of `self` is also listed as `self.name`.
    names: frozenset[str]
    strings: frozenset[str]
    global_names: frozenset[str]
    assigned_globals: frozenset[str]


@cache
def read_code_names(code: CodeType) -> CodeNames:
    names: set[str] = set()
    strings: set[str] = set()
    accesses: set[tuple[str, str]] = set()
    for nested in _walk_code(code):
        names.update(nested.co_names)
        for constant in nested.co_consts:
            items = constant if isinstance(constant, tuple | frozenset) else (constant,)
            strings.update(item for item in items if type(item) is str)
        instructions = list(dis.get_instructions(nested))
        for load, access in pairwise(instructions):
            # Since Python 3.13, one instruction may load two variables.
            if access.opname.endswith(("_ATTR", "_METHOD")) and load.argrepr.endswith("self"):
                names.add(f"self.{access.argval}")
        accesses.update((x.opname, x.argval) for x in instructions if x.opname.endswith("_GLOBAL"))
    return CodeNames(
        frozenset(names),
        frozenset(strings),
        frozenset(name for _, name in accesses),
        frozenset(name for opname, name in accesses if opname != "LOAD_GLOBAL"),
    )


def describe_code(code: CodeType) -> bytes:
    """Return the instructions, names and constants of `code`, without its file or line numbers."""
    description = []
    for nested in _walk_code(code):
        constants = (x for x in nested.co_consts if not isinstance(x, CodeType))
        ordered = [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in constants]
        description.append((nested.co_code, nested.co_names, ordered))
    return repr(description).encode()


def list_executed_names(run: Callable[[], object]) -> list[tuple[str, Any]]:
    """Call `run`, and return each name on a line that this thread executes in the model's code.

    Each name comes with the value of the global variable of that name, or with None.
    """
    lines: dict[tuple[CodeType, int], dict[str, Any]] = {}

    def record_line(frame: FrameType, *_: Any) -> Any:
        lines[frame.f_code, frame.f_lineno] = frame.f_globals
        return record_line

    def select_frame(frame: FrameType, *_: Any) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return None if package in _INFRASTRUCTURE else record_line

    previous_tracer = sys.gettrace()
    sys.settrace(select_frame)
    try:
        run()
    finally:
        sys.settrace(previous_tracer)
    return [
        (name, namespace.get(name))
        for (code, line), namespace in lines.items()
        for name in _group_names_by_line(code).get(line, ())
    ]


def get_package(definition: Any) -> str:
    """Return the top-level package that defines a class, a function or a Python module."""
    if isinstance(definition, FunctionType):  # A wrapper copies `__module__`, but not its globals.
        name = definition.__globals__.get("__name__")
    else:
        name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    return str(name).partition(".")[0]


def is_infrastructure(definition: Any) -> bool:
    return get_package(definition) in _INFRASTRUCTURE


def is_user_code(definition: Any) -> bool:
    """Whether a class, a function or a Python module is defined outside any installed library."""
    if isinstance(definition, FunctionType):
        path = definition.__code__.co_filename
    else:
        is_module = isinstance(definition, ModuleType)
        module = definition if is_module else sys.modules.get(str(definition.__module__))
        path = getattr(module, "__dict__", {}).get("__file__") or ""
    return not is_infrastructure(definition) and not path.startswith(_LIBRARY_DIRECTORIES)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


@cache
def _group_names_by_line(code: CodeType) -> dict[int | None, set[str]]:
    first_lines = {start: line for start, _, line in code.co_lines()}
    names: dict[int | None, set[str]] = {}
    line = None
    for instruction in dis.get_instructions(code):
        line = first_lines.get(instruction.offset, line)
        if instruction.opcode in dis.hasname or instruction.opcode in dis.hasfree:
            names.setdefault(line, set()).add(instruction.argval)
    return names
