"""A state plan tells the inputs that grow with a KV cache from those of the encoder."""

from functools import partial

from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.patching import Patches
from lightning_trt.export.state_conversion import StateConverter
from lightning_trt.simulation import replay
from tests.pipeline.test_generation import make_prompts, make_translator


def test_encoder_inputs_with_length_of_cache_are_not_history_inputs():
    net = make_translator()
    modules = Modules(net)
    converter = StateConverter(modules)
    length_inputs = set()

    def run_stateful_call(forward, args, kwargs):
        update = converter.find_update(Call.from_arguments("", net, args, kwargs))
        length_inputs.add((update.plan.step.chunk_inputs, update.plan.step.history_inputs))
        return update.run_calls(partial(replay.run_call, modules, None))

    with Patches() as patches:
        patches.add(net, run_stateful_call)
        net.generate(**make_prompts(2, 2))  # The plans are made at a cache length of 2.
    assert length_inputs == {(("decoder_input_ids",), ())}
