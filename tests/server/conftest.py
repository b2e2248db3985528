import pytest

from support.serving import scripted_model, serving


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(scripted):
    """With the default settings, but for a context that a test can fill."""
    with serving(scripted, "--context", 4096) as served:
        yield served
