"""`generate()` runs on engines whose inputs and outputs include the KV cache."""

import runpy
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError
from lightning_trt.artifact import nodes
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.patching import Patches
from lightning_trt.capture.recorder import Recorder
from lightning_trt.export.state_conversion import StateConverter
from lightning_trt.simulation import replay
from tests.harness import Task, calibrate_model, compute_relative_error, fit_model

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/generate_numpy.py"))
DECODER_OPTIONS = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}


def make_decoder(family="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **DECODER_OPTIONS | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def make_translator():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=64,
        d_model=32,
        d_kv=16,
        d_ff=64,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def make_prompts(*lengths, token_count=6, **options):
    """Return the arguments of `generate` for prompts that are padded on the left."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().flip(1)
    tokens = torch.randint(3, 64, mask.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    return options | {
        "input_ids": tokens * mask,
        "attention_mask": mask,
        "min_new_tokens": token_count,
        "max_new_tokens": token_count,
        "output_logits": True,
        "return_dict_in_generate": True,
    }


class GenerationTask(Task):
    def validation_step(self, batch, batch_idx):
        self.test_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.results.append(self.net.generate(**batch))


def export_generator(net, batches, directory, **options):
    run = calibrate_model(GenerationTask(net), batches, {"dirpath": directory}, **options)
    run.outputs = run.run_test(batches)
    run.loaded = lightning_trt.load(directory)
    net.eval()
    return run


def assert_decodes_like_float(net, batch, output, tolerance):
    """Compare the logits of each step with those of one float call without a cache."""
    step_count = len(output.logits)
    tokens = output.sequences[:, :-1]
    if net.config.is_encoder_decoder:
        arguments = {"decoder_input_ids": tokens, "attention_mask": batch["attention_mask"]}
        tokens = batch["input_ids"]
    else:
        mask = nn.functional.pad(batch["attention_mask"], (0, step_count - 1), value=1)
        arguments = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        expected = net(tokens, use_cache=False, **arguments).logits[:, -step_count:]
    assert 0 < compute_relative_error(torch.stack(output.logits, 1), expected) < tolerance


DECODER_BATCHES = [make_prompts(5, 3, 4, 2), make_prompts(6, 6), make_prompts(4, 2, num_beams=2)]
TRANSLATOR_BATCHES = [make_prompts(7, 3), make_prompts(5, 5)]


@pytest.fixture(scope="module")
def decoder_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decoder")
    return export_generator(make_decoder(), DECODER_BATCHES, directory, formats="int8-weights")


@pytest.fixture(scope="module")
def translator_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("translator")
    return export_generator(make_translator(), TRANSLATOR_BATCHES, directory, sensitivity=False)


def test_decoder_has_one_file_for_padded_and_unpadded_prompts_and_steps(decoder_run):
    (partition,) = decoder_run.manifest.partitions
    assert not decoder_run.manifest.fallback_modules
    cache_names = ["cache_layers_0_keys", "cache_layers_0_values"]
    assert partition.state.length_axes == dict.fromkeys(cache_names, 2)
    assert [output.feeds for output in partition.outputs] == [None, *cache_names]
    for batch, output in zip(DECODER_BATCHES[:2], decoder_run.outputs, strict=False):
        assert_decodes_like_float(decoder_run.task.net, batch, output, 0.03)


def test_attached_decoder_repeats_test_including_beam_search(decoder_run):
    net = make_decoder()
    with decoder_run.loaded.attach(net):
        outputs = [net.generate(**batch) for batch in DECODER_BATCHES]
    for actual, expected in zip(outputs, decoder_run.outputs, strict=True):
        assert torch.equal(actual.sequences, expected.sequences)
    # The logits along each winning beam are right only if the engine has seen the reordered cache.
    beams = outputs[2]
    beams.logits = [x[rows] for x, rows in zip(beams.logits, beams.beam_indices.T, strict=True)]
    assert_decodes_like_float(net, DECODER_BATCHES[2], beams, 0.03)


def test_attached_decoder_samples_beyond_tested_lengths(decoder_run):
    net = make_decoder()
    batch = make_prompts(100, token_count=40, do_sample=True)
    with decoder_run.loaded.attach(net):
        output = net.generate(**batch)
    assert output.cache.get_seq_length() == 139
    assert_decodes_like_float(net, batch, output, 0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cache_implementation": "static"}, "class or settings"), ({"use_cache": False}, "no cache")],
)
def test_attached_decoder_rejects_other_cache(decoder_run, options, message):
    net = make_decoder()
    with decoder_run.loaded.attach(net), pytest.raises(LightningTRTError, match=message):
        net.generate(**make_prompts(3, 2, **options))


def test_translator_stores_each_quantized_layer_once(translator_run):
    names = {partition.name for partition in translator_run.manifest.partitions}
    assert names == {"net.encoder", "model-initializer", "model"}
    net = translator_run.task.net
    linears = [f"net.{path}" for path, x in net.named_modules() if isinstance(x, nn.Linear)]
    assert sorted(translator_run.list_layers()) == sorted(linears)
    graph = ir.load(translator_run.export.onnx_path.with_name("model-initializer.onnx")).graph
    layers = (nodes.get_module_path(x.name) for x in graph if x.op_type in nodes.WEIGHTED_OPS)
    assert [path.split(".")[-2:] for path in layers] == [["EncDecAttention", x] for x in "kv"]
    for batch, output in zip(TRANSLATOR_BATCHES, translator_run.outputs, strict=True):
        assert_decodes_like_float(net, batch, output, 0.1)


def test_export_at_fit_end_has_the_encoder_that_validation_calls():
    class TrainedTask(GenerationTask):
        def training_step(self, batch):
            return self.net(batch["input_ids"], labels=batch["input_ids"]).loss

    batches = TRANSLATOR_BATCHES[:1]
    run = fit_model(TrainedTask(make_translator()), batches * 2, batches)
    assert "net.encoder" in [partition.module for partition in run.manifest.partitions]


def test_simulation_quantizes_encoder_that_generate_calls(translator_run):
    batch = TRANSLATOR_BATCHES[0] | {"output_hidden_states": True}
    simulated, expected = (
        translator_run.run_test([batch], run_on)[0].encoder_hidden_states[-1]
        for run_on in ("simulated", "float")
    )
    assert 0 < compute_relative_error(simulated, expected) < 0.1


@pytest.mark.parametrize(("name", "start_token"), [("decoder_run", None), ("translator_run", 0)])
def test_numpy_example_generates_tokens_of_attached_model(request, name, start_token):
    run = request.getfixturevalue(name)
    batch = make_prompts(4, 4, eos_token_id=None)
    with run.loaded.attach(run.task):
        expected = run.task.net.generate(**batch).sequences[:, -6:]
    tokens = EXAMPLE["generate_tokens"](run.loaded, batch["input_ids"].numpy(), 6, start_token)
    np.testing.assert_array_equal(tokens, expected)


def test_recorder_keeps_prompt_and_exponentially_spaced_steps():
    net = make_decoder()
    modules = Modules(net)
    recorder = Recorder(modules, ("",))
    recorder.start_step()
    output = net.generate(**make_prompts(3, 2, token_count=9))
    calls = recorder.finish_step()
    recorder.close()
    for call, step_index in zip(calls, [0, 1, 3, 7], strict=True):
        logits = replay.run_call(modules, None, call).logits[:, -1]
        torch.testing.assert_close(logits, output.logits[step_index])


@pytest.mark.parametrize(
    ("family", "config", "options", "layout_count"),
    [
        ("qwen2", {}, {}, 1),
        ("mistral", {"sliding_window": 5}, {}, 1),
        ("gemma2", {"sliding_window": 5, "num_hidden_layers": 2, "head_dim": 8}, {}, 1),
        ("llama", {}, {"cache_implementation": "static"}, 2),
        ("mamba", {}, {}, 2),
    ],
)
def test_stateful_calls_compute_same_logits_as_model(family, config, options, layout_count):
    net = make_decoder(family, **config)
    batch = make_prompts(3, 2, **options)
    expected = net.generate(**batch)
    modules = Modules(net)
    converter = StateConverter(modules)
    digests = set()

    def run_stateful_call(forward, args, kwargs):
        update = converter.find_update(Call.from_arguments("", net, args, kwargs))
        digests.add(update.plan.step.digest)
        return update.run_calls(partial(replay.run_call, modules, None))

    with Patches() as patches:
        patches.add(net, run_stateful_call)
        torch.testing.assert_close(net.generate(**batch).logits, expected.logits)
    assert len(digests) == layout_count


class History:
    def __init__(self, make_container=list):
        self.features = make_container()
        self.length = 0


class Summarizer(nn.Module):
    """Mutates `history` without returning it, and has position embeddings for 20 frames."""

    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(20, 16)
        self.layer = nn.Linear(16, 16)

    def forward(self, frames, history):
        positions = torch.arange(frames.shape[1]) + history.length
        features = self.layer(frames + self.positions(positions))
        if history.features:
            features = torch.cat([history.features.pop(), features], 1)
        history.features.append(features)
        history.length += frames.shape[1]
        return features.mean(1)


class StreamingTask(GenerationTask):
    make_container = list

    def test_step(self, batch, batch_idx):
        history = History(self.make_container)
        self.results.append([self.net(frames, history) for frames in batch])
        self.history = history


def test_own_state_class_runs_on_one_engine_up_to_its_position_limit():
    batches = [torch.randn(3, 7, 16).split([4, 1, 2], 1)]
    run = calibrate_model(StreamingTask(Summarizer()), batches)
    run.assert_matches_simulation(batches)
    assert len(run.manifest.partitions) == 1
    assert run.task.history.length == 7
    assert [x.shape for x in run.task.history.features] == [(3, 7, 16)]
    with lightning_trt.load("export").attach(run.task.eval()):
        run.task.test_step(torch.randn(1, 20, 16).split(5, 1), 0)
        with pytest.raises(LightningTRTError, match="only valid where"):
            run.task.test_step(torch.randn(1, 21, 16).split(7, 1), 0)


def test_state_that_cannot_be_rebuilt_falls_back_to_layers():
    batches = [torch.randn(3, 7, 16).split([4, 1, 2], 1)]
    task = StreamingTask(Summarizer())
    task.make_container = deque
    run = calibrate_model(task, batches)
    run.assert_matches_simulation(batches)
    assert [partition.module for partition in run.manifest.partitions] == ["net.layer"]
