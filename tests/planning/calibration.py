"""Plan and calibrate a network without a Trainer."""

from lightning_trt.calibration.calibrator import Calibrator
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules


def make_call(net, x):
    return Call.from_arguments("", net, (x,), {})


def calibrate_state(net, x):
    """Return the quantization state of `net`, calibrated on the one batch `x`."""
    calibrator = Calibrator(Modules(net))
    calls = [make_call(net, x)]
    state = calibrator.create_state(("",), calls, [])
    calibrator.observe_calls(state, calls)
    calibrator.update_scales(state)
    return state
