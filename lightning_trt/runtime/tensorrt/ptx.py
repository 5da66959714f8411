"""Generate the PTX of the elementwise kernels for device arrays, which the driver compiles.

Each thread handles one element of several operands that have one shape and any strides. A kernel's
parameters are 64-bit integers: the shape's element count and sizes, then each operand's address
and its strides in bytes. No operand may be empty.
"""

from __future__ import annotations

from functools import cache

KERNEL_NAME = "elementwise"
THREADS_PER_BLOCK = 256

_INTEGER_TYPES = {"bool": "u8"} | {
    f"{dtype}{bits}": f"{sign}{bits}"
    for dtype, sign in (("int", "s"), ("uint", "u"))
    for bits in (8, 16, 32, 64)
}
DTYPES = (*_INTEGER_TYPES, "float16", "bfloat16", "float32", "float64")

_NON_FINITE_TESTS = {"nan": "notanumber", "inf": "infinite"}
# `%value_T` and `%bound_T` hold elements in the compute type T.
_REGISTERS = (
    ".reg .pred %condition",
    ".reg .b16 %half",
    ".reg .b32 %word",
    ".reg .b64 %index, %size, %coordinate, %stride, %address<4>",
    *(f".reg .{t} %value_{t}, %bound_{t}" for t in ("s64", "f32", "f64")),
)


@cache
def generate_copy_kernel(rank: int, source_dtype: str, target_dtype: str) -> str:
    """Return a kernel over (source, target). The dtypes are both floats or both integers."""
    body = _generate_load("%value", "%address0", source_dtype)
    body += _generate_store("%address1", _get_compute_type(source_dtype), target_dtype)
    # The conversion to BF16 needs Ampere, as TensorRT's BF16 does.
    return _generate_kernel(rank, 2, body, "sm_80" if target_dtype == "bfloat16" else "sm_70")


@cache
def generate_check_kernel(rank: int, dtype: str, rejects: tuple[str, ...], has_bounds: bool) -> str:
    """Return a kernel over (values, flag), or with `has_bounds` over (values, flag, low, high).

    It sets the byte `flag` if a value is in `rejects`, or its integer part is outside the bounds.
    """
    compute_type = _get_compute_type(dtype)
    value = f"%value_{compute_type}"
    set_flag = "@%condition st.u8 [%address1], 1"
    body = _generate_load("%value", "%address0", dtype)
    if dtype not in _INTEGER_TYPES:
        for name in rejects:
            body += [f"testp.{_NON_FINITE_TESTS[name]}.{compute_type} %condition, {value}"]
            body += [set_flag]
        if has_bounds:
            body += [f"cvt.rzi.{compute_type}.{compute_type} {value}, {value}"]
    if has_bounds:
        for comparison, address in ("lt", "%address2"), ("gt", "%address3"):
            body += _generate_load("%bound", address, dtype)
            operands = f"%condition, {value}, %bound_{compute_type}"
            body += [f"setp.{comparison}.{compute_type} {operands}", set_flag]
    return _generate_kernel(rank, 4 if has_bounds else 2, body, "sm_70")


def _generate_kernel(rank: int, operand_count: int, body: list[str], target: str) -> str:
    """Return a module that runs `body` with the element of operand N at `%addressN`."""
    operands = range(operand_count)
    parameters = ["count", *(f"size{axis}" for axis in range(rank))]
    for operand in operands:
        parameters += [f"base{operand}", *(f"stride{operand}_{axis}" for axis in range(rank))]
    statements = [
        *_REGISTERS,
        "mov.u32 %word, %tid.x",
        "cvt.u64.u32 %index, %word",
        "mov.u32 %word, %ctaid.x",
        f"mad.wide.u32 %index, %word, {THREADS_PER_BLOCK}, %index",
        "ld.param.u64 %size, [count]",
        "setp.ge.u64 %condition, %index, %size",
        "@%condition ret",
        *(f"ld.param.u64 %address{operand}, [base{operand}]" for operand in operands),
    ]
    for axis in reversed(range(rank)):
        if axis:
            statements += [
                f"ld.param.u64 %size, [size{axis}]",
                "rem.u64 %coordinate, %index, %size",
                "div.u64 %index, %index, %size",
            ]
        else:
            statements += ["mov.u64 %coordinate, %index"]
        for operand in operands:
            statements += [
                f"ld.param.s64 %stride, [stride{operand}_{axis}]",
                f"mad.lo.s64 %address{operand}, %coordinate, %stride, %address{operand}",
            ]
    declarations = ", ".join(f".param .b64 {name}" for name in parameters)
    code = "".join(f"  {statement};\n" for statement in (*statements, *body, "ret"))
    header = f".version 7.0\n.target {target}\n.address_size 64\n"
    return f"{header}.visible .entry {KERNEL_NAME}({declarations})\n{{\n{code}}}\n"


def _get_compute_type(dtype: str) -> str:
    if dtype in _INTEGER_TYPES:
        return "s64"
    return "f64" if dtype == "float64" else "f32"


def _generate_load(prefix: str, address: str, dtype: str) -> list[str]:
    """Load an element of `dtype` into the register with `prefix` of its compute type."""
    compute_type = _get_compute_type(dtype)
    register = f"{prefix}_{compute_type}"
    if dtype == "float16":
        return [f"ld.b16 %half, [{address}]", f"cvt.f32.f16 {register}, %half"]
    if dtype == "bfloat16":
        return [
            f"ld.u16 %word, [{address}]",
            "shl.b32 %word, %word, 16",
            f"mov.b32 {register}, %word",
        ]
    # `ld` extends a narrower integer to the register's width.
    return [f"ld.{_INTEGER_TYPES.get(dtype, compute_type)} {register}, [{address}]"]


def _generate_store(address: str, compute_type: str, dtype: str) -> list[str]:
    """Store the `%value` of `compute_type` as `dtype`, rounded to nearest even."""
    if dtype in _INTEGER_TYPES:
        return [f"st.{_INTEGER_TYPES[dtype]} [{address}], %value_s64"]
    store_half = f"st.b16 [{address}], %half"
    if dtype == "float16":
        return [f"cvt.rn.f16.{compute_type} %half, %value_{compute_type}", store_half]
    target_type = _get_compute_type(dtype)
    statements = []
    if target_type != compute_type:
        conversion = "cvt.rn.f32.f64" if target_type == "f32" else "cvt.f64.f32"
        statements = [f"{conversion} %value_{target_type}, %value_{compute_type}"]
    if dtype == "bfloat16":
        return [*statements, "cvt.rn.bf16.f32 %half, %value_f32", store_half]
    return [*statements, f"st.{target_type} [{address}], %value_{target_type}"]
