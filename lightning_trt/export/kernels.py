"""Keep torch's kernel selection, which depends on the machine, out of an exported graph."""

from __future__ import annotations

from contextlib import ExitStack, suppress

import torch


def disable_kernel_libraries() -> ExitStack:
    """Disable oneDNN, NNPACK and cuDNN, whose size checks would be recorded as model guards."""
    stack = ExitStack()
    cudnn = torch.backends.cudnn
    # The exporter reads `allow_tf32`, which raises if it contradicts the newer `fp32_precision`.
    for backend in (cudnn.rnn, cudnn.conv, cudnn):  # type: ignore[attr-defined]
        stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    with suppress(RuntimeError):
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
    cudnn.allow_tf32 = True
    for library in (torch.backends.mkldnn, torch.backends.nnpack, cudnn):
        stack.enter_context(library.flags(enabled=False))
    return stack
