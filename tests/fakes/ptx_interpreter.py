"""Run branch-free PTX on host memory, with one NumPy element for each thread."""

import ctypes
import operator
import re

import ml_dtypes
import numpy as np

_DTYPES = {"bf16": np.dtype(ml_dtypes.bfloat16)} | {
    f"{prefix}{bits}": np.dtype(f"{kind}{bits // 8}")
    for prefix, kind in ("bu", "uu", "si", "ff")
    for bits in (8, 16, 32, 64)
    if (prefix, bits) != ("f", 8)
}
_OPERATORS = {
    "mov": lambda x: x,
    "rem": operator.mod,
    "div": operator.floordiv,
    "shl": operator.lshift,
    "mad.lo": lambda a, b, c: a * b + c,
    "setp.ge": operator.ge,
    "setp.gt": operator.gt,
    "setp.lt": operator.lt,
    "testp.notanumber": np.isnan,
    "testp.infinite": np.isinf,
}


class Kernel:
    def __init__(self, text):
        self.text = text
        self.name, parameters, body = re.search(
            r"\.entry (\w+)\((.*?)\)\s*{(.*)}", text, re.S
        ).groups()
        self.parameter_names = re.findall(r"\.param \.b64 (\w+)", parameters)
        lines = (line.replace(",", " ").split() for line in body.split(";"))
        self._statements = [words for words in lines if words and words[0] != ".reg"]

    def run_threads(self, block_count, block_size, arguments, check_access):
        """Run the grid. `check_access` gets the address and the size of each load and store."""
        blocks, threads = np.divmod(np.arange(block_count * block_size, dtype="uint32"), block_size)
        self._registers = {"%ctaid.x": blocks, "%tid.x": threads}
        self._parameters = dict(zip(self.parameter_names, arguments, strict=True))
        self._check_access = check_access
        for words in self._statements:
            is_active = np.ones(len(self._registers["%tid.x"]), bool)
            if words[0].startswith("@"):
                is_active = self._registers[words[0][1:]]
                words = words[1:]
            opcode, *operands = words
            if opcode == "ret":
                self._registers = {name: x[~is_active] for name, x in self._registers.items()}
            elif opcode.startswith("st."):
                self._store_values(_DTYPES[opcode[3:]], *operands, is_active)
            else:
                assert is_active.all(), "only `st` and `ret` may have a predicate"
                with np.errstate(all="ignore"):
                    self._registers[operands[0]] = self._evaluate_instruction(opcode, *operands)

    def _evaluate_instruction(self, opcode, destination, *sources):
        name, _, type_name = opcode.rpartition(".")
        dtype = _DTYPES[type_name]
        if name == "ld.param":
            return self._read_operand(str(self._parameters[sources[0][1:-1]]), dtype)
        if name == "ld":
            data = (
                ctypes.string_at(x, dtype.itemsize) for x in self._get_addresses(*sources, dtype)
            )
            values = np.frombuffer(b"".join(data), dtype)
            wide_dtype = {"%word": "uint32", "s64": "int64"}.get(destination.rpartition("_")[2])
            return values.astype(wide_dtype or dtype)
        if name == "mad.wide":
            a, b = (self._read_operand(x, dtype).astype("uint64") for x in sources[:2])
            return a * b + self._read_operand(sources[2], np.dtype("uint64"))
        values = [self._read_operand(source, dtype) for source in sources]
        if name.startswith("cvt."):
            value = np.trunc(*values) if ".rzi." in name else values[0]
            return value.astype(_DTYPES[name.rpartition(".")[2]])
        return _OPERATORS[name](*values)

    def _read_operand(self, operand, dtype):
        if operand.startswith("%"):
            register = self._registers[operand]
            assert register.itemsize == dtype.itemsize, f"{operand} does not have {dtype}'s size"
            return register.view(dtype)
        return np.full(len(self._registers["%tid.x"]), int(operand)).astype(dtype)

    def _store_values(self, dtype, address_operand, source, is_active):
        if source.endswith("_s64"):  # `st` truncates a wider integer register.
            values = self._registers[source].astype(dtype)
        else:
            values = self._read_operand(source, dtype)
        addresses = self._get_addresses(address_operand, dtype, is_active)
        for address, value in zip(addresses, values[is_active], strict=True):
            ctypes.memmove(address, value.tobytes(), dtype.itemsize)

    def _get_addresses(self, operand, dtype, is_active=...):
        addresses = self._registers[operand[1:-1]][is_active].tolist()
        for address in addresses:
            assert address % dtype.itemsize == 0, "the access is misaligned"
            self._check_access(address, dtype.itemsize)
        return addresses
