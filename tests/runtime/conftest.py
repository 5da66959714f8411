from tests.fakes.fixtures import case, gpu  # noqa: F401
