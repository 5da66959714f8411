"""Pretrained models, each with its data and a metric for the quantization loss.

`MODELS[name](Datasets(images, sst2, split))` downloads a model and returns its `Task`.

Speech is synthesized from SST-2's sentences by `espeak-ng`, which must be on PATH, so it has less
noise than recorded speech. The images and film reviews are out of domain for the detector, the
tagger and the reranker, so these models are compared only with their float outputs.
"""

import argparse
import io
import itertools
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import timm
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.io import decode_image

import benchmarks.common  # noqa: F401 (suppresses warnings and log messages)

transformers.logging.disable_progress_bar()

# A model's arguments, and labels for the leading axes of its output. A negative label marks
# padding, which is not evaluated. Unlabeled data uses the label 0.
Batch = tuple[tuple[Tensor, ...], Tensor]
IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
VOICES = "en-us", "en-gb+f3", "en-gb-scotland+m3", "en-us+f2", "en-029+m1"
SAMPLE_RATE_HZ = 16_000
TEXT_BATCH_SIZE = 16


@dataclass(frozen=True)
class Metric:
    """A loss relative to float, on output rows: `loss(actual, expected, labels)`. Lower is better.

    All label-free losses are quadratic in a small error, so their ratios are comparable.
    """

    unit: str
    loss: Callable[[Tensor, Tensor, Tensor], float]
    # Maps outputs to a space in which the squared distance approximates `loss`.
    feature_map: Callable[[Tensor], Tensor]
    is_classification: bool = False
    # The absolute score, `score(outputs, labels)`, if the data is labeled.
    score: Callable[[Tensor, Tensor], float] | None = None


def compute_top1(logits, labels):
    """Return the top-1 accuracy in percent."""
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def compute_perplexity(logits, labels):
    return F.cross_entropy(logits, labels).exp().item()


def compute_top1_drop(actual, expected, labels):
    return compute_top1(expected, labels) - compute_top1(actual, labels)


def compute_perplexity_increase(actual, expected, labels):
    return 100 * (compute_perplexity(actual, labels) / compute_perplexity(expected, labels) - 1)


def compute_cosine_distance(actual, expected, _):
    return 1 - F.cosine_similarity(actual.double(), expected.double()).mean().item()


def compute_kl_divergence(actual, expected, _):
    log_probabilities = (logits.double().log_softmax(1) for logits in (actual, expected))
    return F.kl_div(*log_probabilities, reduction="batchmean", log_target=True).item()


def compute_normalized_mse(actual, expected, _):
    return 100 * (F.mse_loss(actual, expected) / expected.var()).item()


def normalize_detections(outputs):
    """Return the class probabilities and the box of each query, each scaled to unit variance.

    A box is weighted by its query's object probability. `outputs[0]` must be the float output.
    """
    probabilities = outputs[..., :-4].softmax(-1)[..., :-1]
    boxes = outputs[..., -4:]
    float_probabilities = probabilities[0].detach()
    float_boxes = boxes[0].detach()
    weight = float_probabilities.sum(1, keepdim=True)
    box_variance = weight * (float_boxes - (weight * float_boxes).sum(0) / weight.sum()).square()
    probabilities = probabilities / (float_probabilities - float_probabilities.mean(0)).norm()
    return torch.cat([probabilities, boxes * (weight / box_variance.sum()).sqrt()], -1)


def compute_detection_error(actual, expected, _):
    features = normalize_detections(torch.stack([expected, actual]))
    return 100 * features.diff(dim=0).square().sum().item()


def compute_sqrt_softmax(logits):
    return (logits.log_softmax(1) / 2).exp()


TOP1 = Metric("top-1 points lost", compute_top1_drop, compute_sqrt_softmax, True, compute_top1)
PERPLEXITY = Metric(
    "% rise in perplexity",
    compute_perplexity_increase,
    compute_sqrt_softmax,
    score=compute_perplexity,
)
KL = Metric("KL divergence, nats", compute_kl_divergence, compute_sqrt_softmax, True)
COSINE = Metric("1 - cosine", compute_cosine_distance, F.normalize)
MSE = Metric("squared error, % of variance", compute_normalized_mse, lambda scores: scores)
DETECTION_MSE = Metric(
    "squared error, % of variance, classes + boxes",
    compute_detection_error,
    lambda outputs: normalize_detections(outputs[None]),
)


def select_labeled_rows(output, labels):
    """Return `output` as a matrix with one row per evaluated sample, token, frame or query."""
    return output[labels >= 0].flatten(0, -2)


@dataclass(frozen=True)
class Task:
    net: nn.Module  # Maps tensors to one tensor.
    calibration_batches: list[Batch]
    test_batches: list[Batch]
    metric: Metric

    @torch.no_grad()
    def compute_outputs(self, net):
        """Return the output rows of `net`, a variant of this task's model, on the test batches."""
        rows = [select_labeled_rows(net(*inputs), labels) for inputs, labels in self.test_batches]
        return torch.cat(rows)

    @cached_property
    def float_outputs(self):
        return self.compute_outputs(self.net)

    @property
    def labels(self):
        return torch.cat([labels[labels >= 0] for _, labels in self.test_batches])

    def compute_loss(self, outputs):
        return self.metric.loss(outputs, self.float_outputs, self.labels)

    def compute_agreement(self, outputs):
        return compute_top1(outputs, self.float_outputs.argmax(1))


@dataclass(frozen=True)
class Datasets:
    """The data directories. `split` selects one of two disjoint calibration sets.

    Each method returns the calibration set and the test set.
    """

    image_directory: Path
    sst2_directory: Path
    split: int = 0
    # The maximum number of sequences of 64 tokens that calibrate a language model.
    sequence_count: int = 64

    def load_images(self, mean, std, batch_size=25, strides=(1, 1), image_size=224):
        """Return batches. `strides` subsamples the 125 calibration and the 875 test images."""
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))

        def load_batch(labels):
            paths = (self.image_directory / f"{label:03d}.jpg" for label in labels)
            images = torch.stack([decode_image(path, "RGB") for path in paths])
            images = F.interpolate((images / 255 - mean) / std, image_size, mode="bilinear")
            return (images.contiguous(),), labels

        labels = torch.arange(1000)
        is_calibration = labels % 8 == 3 * self.split
        subsets = labels[is_calibration][:: strides[0]], labels[~is_calibration][:: strides[1]]
        return [list(map(load_batch, subset.split(batch_size))) for subset in subsets]

    def load_sentences(self, calibration_count=128, test_count=None):
        """Return `(sentence, label)` pairs, from `train.tsv` and from `dev.tsv`."""
        train, dev = (
            [line.split("\t") for line in (self.sst2_directory / name).read_text().splitlines()]
            for name in ("train.tsv", "dev.tsv")
        )
        return train[calibration_count * self.split :][:calibration_count], dev[:test_count]

    def generate_speech(self, model_id, clip_seconds, clip_counts, batch_size):
        """Return batches of unpadded speech clips. `clip_counts` is the size of each set."""
        extractor = transformers.AutoFeatureExtractor.from_pretrained(model_id)

        def generate_batches(samples, clip_count):
            texts = (text for text, _ in samples)
            utterances = map(synthesize_speech, texts, itertools.cycle(VOICES))
            total_length = clip_count * clip_seconds * SAMPLE_RATE_HZ
            waveform = torch.empty(0)
            while len(waveform) < total_length:
                waveform = torch.cat([waveform, next(utterances)])
            for clips in waveform[:total_length].view(clip_count, -1).split(batch_size):
                inputs = extractor(clips.numpy(), sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt")
                yield (inputs[extractor.model_input_names[0]],), torch.zeros(len(clips))

        return map(list, map(generate_batches, self.load_sentences(256), clip_counts))


def synthesize_speech(text, voice):
    command = ["espeak-ng", "-v", voice, "--stdin", "--stdout"]
    process = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    sample_rate, waveform = wavfile.read(io.BytesIO(process.stdout))
    return torch.from_numpy(resample_poly(waveform / 2**15, SAMPLE_RATE_HZ, sample_rate)).float()


def make_token_batches(tokenizer, samples, **options):
    """Return padded batches of `samples`, each of which is one or two texts and a label."""
    batches = []
    for start in range(0, len(samples), TEXT_BATCH_SIZE):
        *texts, labels = map(list, zip(*samples[start : start + TEXT_BATCH_SIZE], strict=True))
        tokens = tokenizer(*texts, padding=True, return_tensors="pt", **options)
        keys = ["input_ids", "attention_mask", "token_type_ids"][: 1 + len(texts)]
        batches.append((tuple(tokens[key] for key in keys), torch.tensor(list(map(int, labels)))))
    return batches


class ModelWrapper(nn.Module):
    """Calls a transformers model on one tensor, and concatenates the `fields` of its output."""

    def __init__(self, auto_class, model_id, *fields, submodule="", **options):
        super().__init__()
        net = auto_class.from_pretrained(model_id, dtype=torch.float32, **options)
        self.net = net.get_submodule(submodule)
        self.fields = fields
        self.eval()

    def merge_fields(self, output):
        tensors = [output[field] for field in self.fields]
        return torch.cat(tensors, -1) if len(tensors) > 1 else tensors[0]

    def forward(self, inputs):
        return self.merge_fields(self.net(inputs))


class TextWrapper(ModelWrapper):
    def forward(self, tokens, mask, segments=None):
        options = {} if segments is None else {"token_type_ids": segments}
        return self.merge_fields(self.net(tokens, attention_mask=mask, **options))


class SentenceEmbedder(TextWrapper):
    def forward(self, tokens, mask):
        return (super().forward(tokens, mask) * mask[..., None]).sum(1)


class SpanScorer(TextWrapper):
    def merge_fields(self, output):
        return torch.stack([output[field] for field in self.fields], -1)


def load_image_classifier(model_id, datasets):
    net = timm.create_model(model_id, pretrained=True).eval()
    config = net.pretrained_cfg
    return Task(net, *datasets.load_images(config["mean"], config["std"]), TOP1)


def load_image_encoder(model_id, datasets):
    net = ModelWrapper(transformers.AutoModel, model_id, "pooler_output")
    subsets = datasets.load_images(**IMAGENET_STATISTICS, batch_size=5, strides=(1, 4))
    return Task(net, *subsets, COSINE)


def load_detector(model_id, datasets):
    net = ModelWrapper(transformers.AutoModelForObjectDetection, model_id, "logits", "pred_boxes")
    subsets = datasets.load_images(
        **IMAGENET_STATISTICS, batch_size=4, strides=(2, 8), image_size=384
    )
    return Task(net, *subsets, DETECTION_MSE)


def load_text_classifier(model_id, datasets):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    net = TextWrapper(transformers.AutoModelForSequenceClassification, model_id, "logits")
    subsets = datasets.load_sentences()
    return Task(net, *(make_token_batches(tokenizer, samples) for samples in subsets), TOP1)


def load_text_encoder(model_id, datasets, submodule=""):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    net = SentenceEmbedder(
        transformers.AutoModel, model_id, "last_hidden_state", submodule=submodule
    )
    subsets = datasets.load_sentences(test_count=400)
    return Task(net, *(make_token_batches(tokenizer, samples) for samples in subsets), COSINE)


def load_tagger(model_id, datasets):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)

    def restore_case(word):
        """SST-2 is lowercase. A word with fewer tokens when capitalized is usually a name."""
        return min(word, word.capitalize(), key=lambda form: len(tokenizer.tokenize(form)))

    def make_batches(samples):
        texts = (" ".join(map(restore_case, text.split())) for text, _ in samples)
        samples = [(f"{text[0].upper()}{text[1:]} .", 0) for text in texts]
        return [(inputs, inputs[1] - 1) for inputs, _ in make_token_batches(tokenizer, samples)]

    net = TextWrapper(transformers.AutoModelForTokenClassification, model_id, "logits")
    return Task(net, *map(make_batches, datasets.load_sentences(test_count=400)), KL)


def load_reranker(model_id, datasets):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)

    def make_batches(samples, query_count):
        """Pair each query, a sentence's 4 longest words, with the 4 texts that overlap it most."""
        texts = [text for text, _ in samples]
        pairs = []
        for text in texts[:query_count]:
            words = sorted(dict.fromkeys(text.split()), key=len)[-4:]
            passages = sorted(texts, key=lambda passage: -len(set(words) & set(passage.split())))
            pairs += [(" ".join(words), passage, 0) for passage in passages[:4]]
        return make_token_batches(tokenizer, pairs)

    net = TextWrapper(transformers.AutoModelForSequenceClassification, model_id, "logits")
    return Task(net, *map(make_batches, datasets.load_sentences(872), (32, 256)), MSE)


def load_question_answerer(model_id, datasets):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    questions = "What is reviewed?", "How is the film?", "Who is named?", "What went wrong?"

    def make_batches(samples):
        pairs = [(query, text, 0) for query, (text, _) in zip(itertools.cycle(questions), samples)]
        batches = make_token_batches(tokenizer, pairs, return_token_type_ids=True)
        return [(inputs[:2], inputs[1] - 1) for inputs, _ in batches]

    net = SpanScorer(
        transformers.AutoModelForQuestionAnswering, model_id, "start_logits", "end_logits"
    )
    return Task(net, *map(make_batches, datasets.load_sentences(test_count=400)), MSE)


def load_language_model(model_id, datasets):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)

    def make_batches(samples, sequence_count):
        tokens = tokenizer(". ".join(text for text, _ in samples), return_tensors="pt").input_ids
        sequences = tokens[0].unfold(0, 64, 64)[:sequence_count]
        return [((ids,), F.pad(ids[:, 1:], (0, 1), value=-1)) for ids in sequences.split(8)]

    net = ModelWrapper(transformers.AutoModelForCausalLM, model_id, "logits", use_cache=False)
    counts = datasets.sequence_count, 48
    return Task(net, *map(make_batches, datasets.load_sentences(256, 256), counts), PERPLEXITY)


def load_speech_encoder(model_id, datasets):
    net = ModelWrapper(transformers.AutoModel, model_id, "last_hidden_state", submodule="encoder")
    return Task(net, *datasets.generate_speech(model_id, 30, (16, 32), batch_size=2), COSINE)


def load_speech_recognizer(model_id, datasets):
    net = ModelWrapper(transformers.AutoModelForCTC, model_id, "logits")
    return Task(net, *datasets.generate_speech(model_id, 4, (32, 48), batch_size=2), KL)


# The calibration transforms were developed on the first two groups; the third evaluates them.
GROUPS = {
    "common": {
        "resnet18": partial(load_image_classifier, "resnet18.a1_in1k"),
        "mobilenetv2": partial(load_image_classifier, "mobilenetv2_100.ra_in1k"),
        "efficientnet-b0": partial(load_image_classifier, "efficientnet_b0.ra_in1k"),
        "mobilenetv3-large": partial(load_image_classifier, "mobilenetv3_large_100.ra_in1k"),
        "vit-tiny": partial(load_image_classifier, "vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
        "distilbert": partial(
            load_text_classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        ),
    },
    "hard": {
        "mobilenetv3-small": partial(load_image_classifier, "mobilenetv3_small_100.lamb_in1k"),
        "minilm": partial(load_text_encoder, "sentence-transformers/all-MiniLM-L6-v2"),
        "smollm2": partial(load_language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        "dinov2": partial(load_image_encoder, "facebook/dinov2-small"),
        "whisper": partial(load_speech_encoder, "openai/whisper-tiny"),
        "detr": partial(load_detector, "facebook/detr-resnet-50"),
        "reranker": partial(load_reranker, "cross-encoder/ms-marco-MiniLM-L6-v2"),
    },
    "held-out": {
        "wav2vec2": partial(load_speech_recognizer, "facebook/wav2vec2-base-960h"),
        "bert-ner": partial(load_tagger, "dslim/bert-base-NER"),
        "squad": partial(
            load_question_answerer, "distilbert/distilbert-base-cased-distilled-squad"
        ),
        "t5": partial(load_text_encoder, "google-t5/t5-small", submodule="encoder"),
        "resnet50": partial(load_image_classifier, "resnet50.a1_in1k"),
        "regnet": partial(load_image_classifier, "regnety_002.pycls_in1k"),
    },
}
MODELS = {name: load_task for group in GROUPS.values() for name, load_task in group.items()}
MODELS["distilgpt2"] = partial(load_language_model, "distilbert/distilgpt2")
DEFAULT_PLAN_MODELS = [
    "vit-tiny",
    "minilm",
    "resnet50",
    "mobilenetv2",
    "mobilenetv3-large",
    "efficientnet-b0",
]


def parse_plan_arguments(description):
    """Parse `IMAGES SST2 DIRECTORY [NAME ...]`. Return the datasets and a directory per model."""
    parser = argparse.ArgumentParser(description=description)
    for argument in ("images", "sst2", "directory"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("names", nargs="*", default=DEFAULT_PLAN_MODELS, help=", ".join(MODELS))
    arguments = parser.parse_args()
    directories = {name: arguments.directory / name for name in arguments.names}
    return Datasets(arguments.images, arguments.sst2), directories
