from tests.fakes.fixtures import gpu  # noqa: F401
