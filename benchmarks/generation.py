"""Run `generate()` of pretrained models on engines, and compare it with the float model.

    python -m benchmarks.generation DIRECTORY [NAME ...]

Each model is calibrated and tested by a Trainer. A second process then attaches the export to a new
model, checks that it generates the test's tokens, and measures. Whisper needs `espeak-ng` on PATH.
The sentences and their translations were written by a language model.
"""

import argparse
import copy
import itertools
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytorch_lightning as pl
import torch
import transformers
from torch.utils.data import DataLoader
from torchmetrics.functional.text import chrf_score, word_error_rate

import lightning_trt
from benchmarks import common
from benchmarks.pretrained import SAMPLE_RATE_HZ, VOICES, synthesize_speech

CALIBRATION_SENTENCES = [
    "The museum opens at nine and closes early on public holidays.",
    "Please send me the report before the meeting on Friday.",
    "Heavy rain is expected in the north of the country tonight.",
    "My brother repairs old bicycles in a small shop near the river.",
    "Scientists have found a new kind of fish in the deep ocean.",
    "We could not find a table, so we ate our lunch in the park.",
    "The price of bread has risen twice since the start of the year.",
    "She learned to play the piano when she was six years old.",
]
TEST_SENTENCES = {
    "The train to the city leaves every morning at seven.": (
        "Der Zug in die Stadt fährt jeden Morgen um sieben ab."
    ),
    "I would like a cup of coffee and a glass of water.": (
        "Ich hätte gern eine Tasse Kaffee und ein Glas Wasser."
    ),
    "The children are playing in the garden behind the house.": (
        "Die Kinder spielen im Garten hinter dem Haus."
    ),
    "We have to find a solution to this problem very soon.": (
        "Wir müssen sehr bald eine Lösung für dieses Problem finden."
    ),
    "The government wants to build more schools and hospitals.": (
        "Die Regierung will mehr Schulen und Krankenhäuser bauen."
    ),
    "He bought a new car because the old one was too small.": (
        "Er kaufte ein neues Auto, weil das alte zu klein war."
    ),
    "The weather was cold, but the hotel was warm and quiet.": (
        "Das Wetter war kalt, aber das Hotel war warm und ruhig."
    ),
    "Many people in this town work in the factory by the lake.": (
        "Viele Menschen in dieser Stadt arbeiten in der Fabrik am See."
    ),
}
BATCH_SIZE = 4
# The lengths of the cache at which one step is timed.
TIMED_LENGTHS = 16, 400
TIMING_ROUND_COUNT = 9


@dataclass
class Task:
    net: torch.nn.Module
    # Maps sentences to the inputs of `generate`.
    encode: Callable
    metric_name: str
    # Maps the generated tokens of `TEST_SENTENCES`, one tensor for each batch, to a number.
    compute_metric: Callable
    options: dict = field(default_factory=dict)
    formats: str = "int8"

    def make_batches(self, sentences):
        sentences = list(sentences)
        starts = range(0, len(sentences), BATCH_SIZE)
        return [dict(self.encode(sentences[start : start + BATCH_SIZE])) for start in starts]

    def generate_tokens(self, batch, **options):
        return self.net.generate(**batch, do_sample=False, num_beams=1, **self.options | options)


def decode_tokens(tokenizer, outputs):
    return [text for x in outputs for text in tokenizer.batch_decode(x, skip_special_tokens=True)]


def load_translator():
    model_id = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)

    def encode(sentences):
        prompts = [f"translate English to German: {sentence}" for sentence in sentences]
        return tokenizer(prompts, padding=True, return_tensors="pt")

    def compute_chrf(outputs):
        references = [[text] for text in TEST_SENTENCES.values()]
        return 100 * chrf_score(decode_tokens(tokenizer, outputs), references, n_word_order=0)

    net = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_id)
    return Task(net, encode, "chrF", compute_chrf, {"max_new_tokens": 24})


def load_transcriber():
    model_id = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(model_id)

    def encode(sentences):
        clips = [x.numpy() for x in map(synthesize_speech, sentences, itertools.cycle(VOICES))]
        return processor.feature_extractor(clips, sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt")

    def normalize_texts(texts):
        return ["".join(x for x in text.lower() if x.isalnum() or x == " ") for text in texts]

    def compute_error_rate(outputs):
        texts = normalize_texts(decode_tokens(processor.tokenizer, outputs))
        return 100 * word_error_rate(texts, normalize_texts(TEST_SENTENCES))

    net = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(model_id)
    options = {"max_new_tokens": 20, "language": "en", "task": "transcribe"}
    return Task(net, encode, "word error rate, %", compute_error_rate, options)


def load_language_model():
    model_id = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    net = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "pad_token_id": tokenizer.pad_token_id}

    def encode(sentences):
        return tokenizer(sentences, padding=True, return_tensors="pt")

    def compute_perplexity(_):
        """Decode the last 8 tokens of each sentence, one at a time, after the others."""
        losses = []
        for batch in task.make_batches(TEST_SENTENCES):
            targets = batch["input_ids"][:, -8:]
            logits = score_tokens(task, {name: x[:, :-8] for name, x in batch.items()}, targets)
            losses.append(torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets))
        return torch.stack(losses).mean().exp()

    task = Task(net, encode, "perplexity", compute_perplexity, options, "int4-weights")
    return task


MODELS = {
    "t5-small": load_translator,
    "whisper-tiny": load_transcriber,
    "smollm2-135m": load_language_model,
}


class TokenForcer(transformers.LogitsProcessor):
    """Records the scores of each step, and selects `tokens` if they are given."""

    def __init__(self, tokens=None):
        self.tokens = tokens
        self.scores = []

    def __call__(self, input_ids, scores):
        self.scores.append(scores)
        if self.tokens is None:
            return scores
        tokens = self.tokens[:, len(self.scores) - 1, None]
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)


def score_tokens(task, batch, tokens=None):
    """Return the scores `[batch, step, token]` of generating `tokens`, or the greedy ones."""
    forcer = TokenForcer(tokens)
    options = {} if tokens is None else {"max_new_tokens": tokens.shape[1], "min_new_tokens": 0}
    task.generate_tokens(
        batch, logits_processor=transformers.LogitsProcessorList([forcer]), **options
    )
    return torch.stack(forcer.scores, 1)


class Generator(pl.LightningModule):
    def __init__(self, task):
        super().__init__()
        self.net = task.net
        self.generate_tokens = task.generate_tokens
        self.outputs = []

    def test_step(self, batch):
        self.outputs.append(self.generate_tokens(batch))


def export_task(task, directory):
    """Calibrate and test `task`, and store the test's tokens beside the export."""
    model = Generator(task)
    qat = lightning_trt.QATCallback(formats=task.formats)
    export = lightning_trt.TRTExportCallback(directory / "export", baseline=False)
    trainer = pl.Trainer(callbacks=[qat, export], logger=False, enable_progress_bar=False)
    qat.calibrate(trainer, model, DataLoader(task.make_batches(CALIBRATION_SENTENCES), None))
    model.outputs = []
    trainer.test(model, DataLoader(task.make_batches(TEST_SENTENCES), None), verbose=False)
    torch.save([tokens.cpu() for tokens in model.outputs], directory / "tokens.pt")


def record_step(task, length):
    """Return the arguments of the float model's step at a cache of about `length` positions."""
    batch = dict(task.encode(CALIBRATION_SENTENCES[:1]))
    step_count = length
    if not task.net.config.is_encoder_decoder:
        batch = {name: x.repeat(1, length)[:, :length] for name, x in batch.items()}
        step_count = 2
    call_numbers = itertools.count(1)
    steps = []

    def record_arguments(module, args, kwargs):
        if next(call_numbers) == step_count:
            steps.append(copy.deepcopy(kwargs))

    with task.net.register_forward_pre_hook(record_arguments, with_kwargs=True):
        task.generate_tokens(batch, min_new_tokens=step_count, max_new_tokens=step_count)
    return steps[0]


def time_steps(nets, steps):
    """Return the least CPU milliseconds of each step, for each of `nets`. The runs alternate."""
    times = torch.zeros(TIMING_ROUND_COUNT, len(nets), len(steps))
    for index in itertools.product(*map(range, times.shape)):
        arguments = copy.deepcopy(steps[index[2]])
        start = time.process_time()
        nets[index[1]](**arguments)
        times[index] = 1000 * (time.process_time() - start)
    return times.amin(0).tolist()


@torch.no_grad()
def measure_export(name, directory):
    """Print the table row of the model `name`, whose export `directory` contains."""
    reference = MODELS[name]()
    task = MODELS[name]()
    loaded = lightning_trt.load(directory / "export")
    assert not loaded.manifest.fallback_modules
    loaded.attach(task.net)  # From here on, a linear layer that ran in PyTorch would raise.
    batches = task.make_batches(TEST_SENTENCES)
    outputs = list(map(task.generate_tokens, batches))
    assert all(map(torch.equal, outputs, torch.load(directory / "tokens.pt")))
    matches = []
    for batch in batches:
        expected = score_tokens(reference, batch).argmax(2)
        is_end = torch.isin(expected, torch.tensor(task.net.generation_config.eos_token_id))
        is_generated = is_end.cumsum(1) - is_end.long() == 0
        matches.append((score_tokens(task, batch, expected).argmax(2) == expected)[is_generated])
    is_equal = torch.cat(matches)
    float_metric = reference.compute_metric(list(map(reference.generate_tokens, batches)))
    steps = [record_step(reference, length) for length in TIMED_LENGTHS]
    times = time_steps([reference.net, task.net], steps)
    common.print_row(
        name,
        task.formats,
        len(loaded.manifest.partitions),
        f"{is_equal.sum()} of {len(is_equal)}",
        f"{task.metric_name}: {float_metric:.1f}, {task.compute_metric(outputs):.1f}",
        *(f"{short:.0f}, {long:.0f} (×{long / short:.2f})" for short, long in times),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", help="run only models whose name contains one of these")
    parser.add_argument("--measure", action="store_true", help="only measure an earlier export")
    arguments = parser.parse_args()
    if not arguments.measure:
        timing = "ms per token at lengths {} and {}".format(*TIMED_LENGTHS)
        common.print_header(
            *("Model", "Format", "Files", "Tokens equal to float's", "Metric: float, engine"),
            *(f"Float: {timing}", f"Engine: {timing}"),
        )
    for name, load_task in common.select_models(MODELS, arguments.names):
        if arguments.measure:
            measure_export(name, arguments.directory / name)
            continue
        with common.suppress_stdout():
            export_task(load_task(), arguments.directory / name)
        sys.stdout.flush()
        command = ["-m", "benchmarks.generation", str(arguments.directory), name, "--measure"]
        subprocess.run([sys.executable, *command], check=True)


if __name__ == "__main__":
    main()
