import torch

from lightning_trt.capture.calls import Call
from lightning_trt.capture.samples import Samples, SpacedSample


def count_stored_bytes(samples):
    calls = (*samples.training_calls, *samples.evaluation_calls)
    return sum(tensor.nbytes for call in calls for tensor in call.tensors)


def make_large_calls(batch_size, megabytes_per_sample):
    # An expanded tensor has a large `nbytes` but allocates one element.
    x = torch.zeros(()).expand(batch_size, megabytes_per_sample * 250_000)
    return [Call("", {"x": x}, 1)]


def test_samples_stay_within_the_byte_limit():
    samples = Samples()
    for is_training in [True] * 40 + [False] * 20:
        samples.sample_batch(make_large_calls(2, 10), is_training)
        assert count_stored_bytes(samples) <= 256e6
    assert len(samples.training_calls) >= 4
    assert len(samples.evaluation_calls) >= 2


def test_batch_over_the_byte_limit_is_truncated():
    samples = Samples()
    samples.sample_batch(make_large_calls(8, 30), training=False)
    assert [call.batch_size for call in samples.evaluation_calls] == [2]


def test_batches_before_a_resume_are_synthesized_from_statistics():
    original = Samples()
    for _ in range(10):
        original.sample_batch([Call("", {"x": 5 + 4 * torch.randn(8, 64)}, 1)], training=True)
    resumed = Samples()
    resumed.load_statistics(original.dump_statistics())
    resumed.sample_batch([Call("", {"x": torch.randn(8, 64)}, 1)], training=True)
    *synthetic_batches, real_batch = (call.tensors[0] for call in resumed.training_calls)
    assert len(synthetic_batches) == 10
    assert abs(real_batch.mean()) < 0.2
    assert all(abs(x.mean() - 5) < 0.8 and abs(x.std() - 4) < 0.6 for x in synthetic_batches)


def test_spaced_sample_spans_the_stream_from_its_first_to_its_last_item():
    samples = {count: SpacedSample(4) for count in (4, 50)}
    for count, sample in samples.items():
        for index in range(count):
            sample.add_item(index)
    assert [sample.items for sample in samples.values()] == [[0, 1, 2, 3], [0, 16, 32, 48, 49]]
