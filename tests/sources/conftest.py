"""A hub on the loopback interface, and a model to publish on it."""

import json
import os

import pytest
from huggingface_hub import constants, hf_api

from support.mock_hub import MockHub
from support.tiny_models import tiny


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process and its children reach only the mock, with the library's default timeouts."""
    server = MockHub()
    for key in [key for key in os.environ if key.startswith("HF_") or key.lower().endswith("_proxy")]:
        monkeypatch.delenv(key)
    monkeypatch.setenv("HF_ENDPOINT", server.address)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path / "cache"))
    # The library has read its variables already.
    template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(hf_api.api, "endpoint", server.address)
    monkeypatch.setattr(constants, "ENDPOINT", server.address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    yield server
    server.close()


@pytest.fixture
def files():
    """A sharded safetensors model whose template has a file of its own."""
    files = {path.name: path.read_bytes() for path in tiny("mixtral").folder.iterdir()}
    settings = json.loads(files["tokenizer_config.json"])
    files["chat_template.jinja"] = settings.pop("chat_template").encode()
    return files | {"tokenizer_config.json": json.dumps(settings).encode()}
