"""Synthetic segmentation and detection data: scikit-learn's digits on a noisy background."""

import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F


def make_samples(sample_count, image_size=64):
    """Return `(image, mask, box)` samples, each with one digit at a random position."""
    digits = torch.tensor(load_digits().images / 16, dtype=torch.float32)
    samples = []
    for digit in digits[torch.randperm(len(digits))[:sample_count]]:
        box_size = int(torch.randint(image_size // 4, image_size // 2, ()))
        left, top = torch.randint(image_size - box_size, (2,)).tolist()
        foreground = F.interpolate(digit[None, None], box_size, mode="bilinear")[0]
        foreground = F.pad(
            foreground, (left, image_size - box_size - left, top, image_size - box_size - top)
        )
        image = (foreground + 0.3 * torch.rand(3, image_size, image_size)).clamp(max=1)
        box = torch.tensor([[left, top, left + box_size, top + box_size]], dtype=torch.float32)
        samples.append((image, (foreground[0] > 0.4).long(), box))
    return samples
