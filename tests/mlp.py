"""The smallest network that the pipeline tests export, and batches for it."""

from torch import nn

from tests.harness import make_image_batches


def make_mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))


def make_vector_batches(*batch_sizes, seed=0):
    return make_image_batches(*batch_sizes, shape=(16,), seed=seed)
