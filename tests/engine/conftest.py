import itertools

import pytest

from onnxruntime_ep_spillway.engine.pacing import Pacer


@pytest.fixture
def every_length(monkeypatch):
    """Tiny models are too quick to gain from drafts, so this dictates their lengths."""
    lengths = itertools.cycle([7, 2, 0, 5, 1, 3, 7, 4, 6])
    monkeypatch.setattr(
        Pacer,
        "choose",
        lambda _, offers, most: [min(each.tokens, next(lengths), most // len(offers)) for each in offers],
    )
