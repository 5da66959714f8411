"""Complex arithmetic, on real and imaginary components.

A traced complex tensor only carries its two components. A view of it carries views of them, so
writes alias as they do in torch, except for the result of `view_as_real`, which is a copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_trt.export.fallback import NotExportableError
from lightning_trt.export.rewrites.primitives import Rewrites, map_aliases, run_in_fp32
from lightning_trt.export.rewrites.provenance import list_leaves, map_leaves

# A real and an imaginary component.
Pair = tuple[Any, Any]
Args = tuple[Any, ...]

_PAIR_ATTRIBUTE = "lightning_trt_components"
_VIEW_FUNCTIONS = """
    getitem view view_as reshape permute transpose swapaxes movedim t T mT contiguous detach squeeze
    unsqueeze flatten unflatten expand expand_as narrow select chunk split unbind resolve_conj
""".split()  # noqa: SIM905
_COPY_FUNCTIONS = """
    clone repeat gather index_select flip roll fft_fftshift fft_ifftshift cat concat stack sum mean
    cumsum neg pad zeros_like empty_like new_zeros new_empty zero
""".split()  # noqa: SIM905
# Functions that act on each component separately, with the indices of their complex arguments.
_COMPONENTWISE: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*_VIEW_FUNCTIONS, *_COPY_FUNCTIONS), (0,)),
    **dict.fromkeys(("add", "radd", "sub", "rsub", "copy"), (0, 1)),
    **dict.fromkeys(("setitem", "masked_fill"), (0, 2)),
    "where": (1, 2),
}
_MULTILINEAR = ("mul", "rmul", "matmul", "mm", "bmm", "einsum", "tensordot")
_FACTORIES = ("zeros", "ones", "empty", "eye", "zeros_like", "ones_like", "new_zeros", "new_ones")


def has_complex(arguments: Any) -> bool:
    """Whether `arguments` contain a complex tensor, number or dtype."""
    values = (x.dtype if isinstance(x, Tensor) else x for x in list_leaves(arguments))
    return any(x.is_complex if isinstance(x, torch.dtype) else type(x) is complex for x in values)


def split_complex(z: Any) -> Pair:
    """Return the real and the imaginary component of any tensor or number."""
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    if not z.is_complex():
        return z, torch.zeros_like(z)
    real, imag = getattr(z, _PAIR_ATTRIBUTE, None) or torch.view_as_real(z).unbind(-1)
    return real, imag


def join_complex(real: Tensor, imag: Tensor) -> Tensor:
    if real.ndim != imag.ndim or real.shape != imag.shape:
        real, imag = torch.broadcast_tensors(real, imag)
    z = torch.complex(real, imag)
    setattr(z, _PAIR_ATTRIBUTE, (real, imag))
    return z


def call_with_complex(function: Any, real_function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Call `function` on complex arguments. `real_function` is `function` with its rewrites."""
    full_name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    name = full_name.strip("_")
    is_in_place = full_name.endswith("_") and not full_name.endswith("__")
    if name in _FACTORIES and has_complex(kwargs.get("dtype")):
        real_args = map_leaves(lambda x: split_complex(x)[0], args)
        real = function(*real_args, **kwargs | {"dtype": kwargs["dtype"].to_real()})
        return join_complex(real, torch.zeros_like(real))
    if name in ("to", "type", "type_as", "cpu", "cuda"):
        return _convert_like(args[0], function(*args, **kwargs))
    # A padding `value` applies only to the real component.
    can_split = not (has_complex(kwargs) or kwargs.get("value") or "out" in kwargs)
    if function is Tensor.where and len(args) == 3:
        real_function = torch.where
        args = args[1], args[0], args[2]
    if can_split and name in _COMPONENTWISE and not (is_in_place and name in _VIEW_FUNCTIONS):
        result = _apply_componentwise(real_function, _COMPONENTWISE[name], args, kwargs)
        return args[0] if is_in_place else result
    if can_split and name in _MULTILINEAR:
        result = _compute_product(getattr(torch, name, torch.mul), args, kwargs)
    elif name == "square" or (name == "pow" and type(args[-1]) in (int, float) and args[-1] == 2):
        result = _compute_product(torch.mul, (args[0], args[0]), {})
    elif name in _FORMULAS and not kwargs:
        result = _FORMULAS[name](*map(split_complex, args))
    elif is_in_place or "out" in kwargs:
        raise NotExportableError(f"`{full_name}` writes to a complex tensor, which is unsupported")
    else:
        args, kwargs = map_leaves(_rebuild_complex, (args, kwargs))
        return function(*args, **kwargs)
    if not is_in_place:
        return join_complex(*result) if isinstance(result, tuple) else result
    for component, new_value in zip(split_complex(args[0]), result, strict=True):
        component.copy_(new_value)
    return args[0]


def _rebuild_complex(x: Any) -> Any:
    """Join the components of `x` again, since they may have been modified after its creation."""
    has_components = isinstance(x, Tensor) and hasattr(x, _PAIR_ATTRIBUTE)
    return join_complex(*getattr(x, _PAIR_ATTRIBUTE)) if has_components else x


def _convert_like(z: Tensor, like: Any) -> Any:
    if like is z or not isinstance(like, Tensor):
        return like
    real, imag = (x.to(like.device, like.dtype.to_real()) for x in split_complex(z))
    return join_complex(real, imag) if like.is_complex() else real


def _apply_componentwise(function: Any, indices: tuple[int, ...], args: Args, kwargs: Any) -> Any:
    def apply_to_component(component_index: int) -> Any:
        def get_component(x: Any) -> Any:
            return split_complex(x)[component_index]

        operands = (map_leaves(get_component, x) if i in indices else x for i, x in enumerate(args))
        return function(*operands, **kwargs)

    real, imag = map(apply_to_component, (0, 1))
    if isinstance(real, Tensor):
        return join_complex(real, imag)
    return real and tuple(map(join_complex, real, imag))


def _compute_product(function: Any, args: Any, kwargs: dict[str, Any]) -> Pair:
    """Expand a multilinear `function` over its complex `args`. The imaginary result may be None."""
    leaves = list_leaves(args)
    if (index := next((i for i, x in enumerate(leaves) if has_complex(x)), None)) is None:
        return run_in_fp32(function)(*args, **kwargs), None

    def multiply_component(component: Any) -> Pair:
        operands = iter([*leaves[:index], component, *leaves[index + 1 :]])
        return _compute_product(function, map_leaves(lambda _: next(operands), args), kwargs)

    (a, b), (c, d) = map(multiply_component, split_complex(leaves[index]))
    return (a, c) if b is None else (a - d, b + c)


def _from_polar(magnitude: Tensor, angle: Tensor) -> Pair:
    return magnitude * angle.cos(), magnitude * angle.sin()


@run_in_fp32
def _compute_quotient(z: Pair, w: Pair) -> Pair:
    a, b = z
    c, d = w
    squared_norm = c * c + d * d
    return (a * c + b * d) / squared_norm, (b * c - a * d) / squared_norm


_FORMULAS: dict[str, Callable[..., Any]] = {
    "real": lambda z: z[0],
    "imag": lambda z: z[1],
    "view_as_real": lambda z: torch.stack(z, -1),
    "conj": lambda z: (z[0].clone(), -z[1]),
    "abs": lambda z: torch.hypot(*z),
    "angle": lambda z: torch.atan2(z[1], z[0]),
    "exp": run_in_fp32(lambda z: _from_polar(z[0].exp(), z[1])),
    "div": _compute_quotient,
    "rdiv": lambda w, z: _compute_quotient(z, w),
}

REWRITES: Rewrites = {
    torch.complex: lambda real, imag: join_complex(real.clone(), imag.clone()),
    torch.polar: lambda abs, angle: join_complex(*run_in_fp32(_from_polar)(abs, angle)),
    torch.view_as_complex: lambda input: join_complex(input[..., 0], input[..., 1]),
} | map_aliases(cfloat=lambda x: join_complex(*split_complex(x.float().clone())))
