import pytest

from support.serving import scripted_model, serving


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(scripted):
    """With the default settings."""
    with serving(scripted) as served:
        yield served
