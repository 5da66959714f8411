import pytest

from lightning_trt.calibration.elimination import find_minimal_subset


@pytest.mark.parametrize(
    ("required", "max_call_count"), [([], 1), ([0], 2), ([1, 2], 8), ([99], 15), ([3, 40], 19)]
)
def test_search_finds_required_items_among_100(required, max_call_count):
    tested_subsets = []

    def is_sufficient(subset):
        tested_subsets.append(subset)
        return set(required) <= set(subset)

    assert find_minimal_subset(range(100), is_sufficient, max_tests=20) == required
    assert len(tested_subsets) <= max_call_count


def test_search_at_test_limit_returns_subset_that_passed():
    tested_subsets = []

    def is_sufficient(subset):
        tested_subsets.append(subset)
        return len(subset) >= 30

    subset = find_minimal_subset(range(100), is_sufficient, max_tests=16)
    assert len(subset) == 30 and subset in tested_subsets and len(tested_subsets) < 32
