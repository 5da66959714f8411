"""Find a small sufficient subset of ranked candidates, with few runs of an expensive test."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def find_minimal_subset(
    candidates: Sequence[T], is_sufficient: Callable[[list[T]], bool], max_tests: int
) -> list[T]:
    """Return a small subset that `is_sufficient`, given that all `candidates` together are.

    1. Exponential search finds the shortest sufficient prefix.
    2. Its last candidate is required. With that one fixed, the search repeats on those before it.
    3. After `max_tests` tests no new search begins, and the candidates not yet eliminated remain.

    Unless it is the whole list, the result has passed the test, even a noisy one.
    """
    required: list[T] = []
    end = len(candidates)
    while end and max_tests > 0:
        failing_length = -1
        passing_length = end
        while passing_length - failing_length > 1:
            doubled = max(2 * failing_length, failing_length + 1)
            length = min(doubled, (failing_length + passing_length) // 2)
            max_tests -= 1
            if is_sufficient([*candidates[:length], *required]):
                passing_length = length
            else:
                failing_length = length
        end = max(passing_length - 1, 0)
        required[:0] = candidates[end:passing_length]
    return [*candidates[:end], *required]
