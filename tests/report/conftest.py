import pytest

from tests.report import samples


@pytest.fixture
def healthy(tmp_path):
    """Measurements of a tested INT8 engine that cause no finding."""
    return samples.make_measurements(tmp_path)
