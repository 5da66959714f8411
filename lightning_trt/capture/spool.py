"""Recorded calls whose tensors are in a temporary file, so that host memory does not limit them."""

from __future__ import annotations

import pickle
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_trt.capture.calls import Call
from lightning_trt.errors import LightningTRTError

_CHUNK_BYTES = 32_000_000


@dataclass(frozen=True)
class _StoredBatch:
    offset: int
    byte_count: int
    sample_count: int
    # The calls, with empty tensors.
    templates: list[Call]


class CallSpool:
    """A uniform sample of up to `max_count` batches of calls, by index.

    The file has no name, and is deleted when it is closed.
    """

    def __init__(self, max_count: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._batches: list[_StoredBatch] = []
        self._max_count = max_count
        self._seen_count = 0
        self._random = random.Random(0)

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def sample_count(self) -> int:
        return sum(batch.sample_count for batch in self._batches)

    def add_batch(self, calls: Sequence[Call]) -> None:
        """Add `calls` by reservoir sampling, since later batches may be of another distribution."""
        self._seen_count += 1
        if len(self._batches) < self._max_count:
            self._batches.append(self._write_batch(calls, None))
        elif (index := self._random.randrange(self._seen_count)) < self._max_count:
            self._batches[index] = self._write_batch(calls, self._batches[index])

    def _write_batch(self, calls: Sequence[Call], replaced: _StoredBatch | None) -> _StoredBatch:
        """Write the tensors of `calls` over those of `replaced` if they fit, else at the end."""
        copies = [call.map_tensors(lambda x: x.detach().to("cpu", copy=True)) for call in calls]
        content = pickle.dumps([call.tensors for call in copies])
        if replaced is not None and len(content) <= replaced.byte_count:
            offset = self._file.seek(replaced.offset)
        else:
            offset = self._file.seek(0, 2)
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise LightningTRTError(
                f"The batches for distillation cannot be written to {tempfile.gettempdir()} "
                f"({error}). Set TMPDIR to a disk with more space, or lower `distillation_steps`."
            ) from error
        templates = [call.map_tensors(lambda x: x.new_empty(0)) for call in copies]
        return _StoredBatch(offset, len(content), calls[0].batch_size, templates)

    def count_calls(self, indices: Sequence[int]) -> int:
        return sum(len(self._batches[index].templates) for index in indices)

    def read_chunks(self, indices: Sequence[int]) -> Iterator[list[Call]]:
        """Yield the calls of the batches at `indices`, in lists of a bounded size."""
        chunk: list[Call] = []
        byte_count = 0
        for index in indices:
            batch = self._batches[index]
            self._file.seek(batch.offset)
            chunk += map(Call.replace_tensors, batch.templates, pickle.load(self._file))
            byte_count += batch.byte_count
            if byte_count >= _CHUNK_BYTES:
                yield chunk
                chunk, byte_count = [], 0
        if chunk:
            yield chunk

    def close(self) -> None:
        self._file.close()
