import itertools

import pytest

from support.pacing import dictate_drafts


@pytest.fixture
def every_length(monkeypatch):
    lengths = itertools.cycle([7, 2, 0, 5, 1, 3, 7, 4, 6])
    dictate_drafts(
        monkeypatch,
        lambda offers, most: [min(each.tokens, next(lengths), most // len(offers)) for each in offers],
    )
