"""One fake CUDA device, for a CUDA build of torch on a machine without a GPU.

Its tensors have `device.type == "cuda"`, so Lightning's CUDA accelerator, CUDA's autocast, the
gradient scaler, the fused quantizers and the export from CUDA tensors all take their GPU branches.
Like a GPU, it rejects operands on different devices and reports host synchronizations.

It does not reproduce a GPU's numerics or speed: all kernels are CPU kernels, cuDNN and fused
attention are disabled, and compiled graphs run eagerly. `torch.cuda.is_available()` stays False,
so TensorRT is not selected and engines run on ONNX Runtime.
"""

import torch
import torch._dynamo  # Dynamo classifies torch's functions by identity, so import it unpatched.
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.cuda.fake_device import kernels, memory, rules

# The real compiler, for tests that generate kernels and launch none.
COMPILE_WITH_INDUCTOR = torch._TorchCompileInductorWrapper.__call__


def install_fake_device():
    _patch_driver_functions()
    memory.install_storage_hooks()
    kernels.install_kernels()
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_triton


def _compile_without_triton(backend, graph, inputs, **options):
    """Run Dynamo and AOTAutograd as on a GPU, but skip code generation."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def _ignore_call(*args, **kwargs):
    pass


def _patch_driver_functions():
    # Autograd queries the current accelerator's streams, so register one without streams.
    _setup_privateuseone_for_python_backend("idle")
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._cuda_clearCublasWorkspaces = _ignore_call
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    # Random numbers come from the CPU's kernels, and so from its generator.
    rng_functions = {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": _ignore_call,
        "manual_seed_all": _ignore_call,
    }
    vars(torch.idle).update(rng_functions)
    vars(torch.cuda).update(
        rng_functions,
        _initialized=True,
        is_available=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        set_device=_ignore_call,
        empty_cache=_ignore_call,
        is_bf16_supported=lambda including_emulation=True: True,
        synchronize=rules.report_synchronization,
        get_sync_debug_mode=rules.get_sync_debug_mode,
        set_sync_debug_mode=rules.set_sync_debug_mode,
    )
