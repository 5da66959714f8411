from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_trt.verify.class_scores import find_class_axis

SCORES = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0, 5, 2, 2])


@pytest.mark.parametrize(
    ("output", "labels", "expected_axis"),
    [
        (SCORES, [CLASSES], 1),
        (SCORES, [CLASSES[:, None]], 1),
        (SCORES, [F.one_hot(CLASSES, 6).float()], 1),
        (SCORES.log_softmax(1), [], 1),
        (torch.randn(2, 3, 4, 4), [torch.full((2, 1, 4, 4), 255, dtype=torch.uint8)], 1),
        (torch.randn(2, 5, 7), [torch.full((2, 5), -100)], 2),
        (SCORES, [], None),
        (SCORES, [SCORES + 1, CLASSES + 1], None),
        (F.normalize(SCORES), [CLASSES], None),
        (SCORES[..., None, None], [CLASSES], None),
    ],
)
def test_class_axis_is_inferred_from_labels_or_probabilities(output, labels, expected_axis):
    assert find_class_axis("output", output, nn.Linear(2, 6), labels) == expected_axis


def test_class_axis_is_inferred_from_output_or_module_name():
    assert find_class_axis("logits", SCORES, nn.Identity(), []) == 1
    net = nn.Sequential(OrderedDict(body=nn.Linear(2, 2), classifier=nn.Linear(2, 6)))
    assert find_class_axis("output", SCORES, net, []) == 1
    assert find_class_axis("output", SCORES[:, :2], net, []) is None
