"""Tiny models are too quick to gain from drafts, so tests dictate their lengths."""

from onnxruntime_ep_spillway.engine.pacing import Pacer


def dictate_drafts(monkeypatch, lengths, is_spent=lambda: False):
    """`lengths(offers, most)` gives each sequence's number of guesses."""
    monkeypatch.setattr(Pacer, "choose", lambda _, offers, most: lengths(offers, most))
    monkeypatch.setattr(Pacer, "is_spent", lambda _: is_spent())
