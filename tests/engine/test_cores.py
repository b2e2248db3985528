"""The CPU device's threads spin only where they have cores to themselves."""

import os

import psutil
import pytest

from onnxruntime_ep_spillway import Model, OffloadOptions
from onnxruntime_ep_spillway.engine import cores, session
from support.tiny_models import tiny


@pytest.mark.parametrize(
    ("percents", "threads", "spins"),
    [
        ([0, 10, 0, 100], 3, True),
        ([100, 0, 100, 0], 2, False),
        ([100, 0, 0, 0], 2, True),
        ([100] * 4, 1, True),
    ],
)
def test_threads_sleep_between_loops_where_others_use_their_cores(percents, threads, spins, monkeypatch):
    """The process may use the first three of four cores."""
    path, entries = tiny("llama").gguf, {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: percents)
    monkeypatch.setattr(cores.time, "process_time", lambda: 0.0)
    monkeypatch.setattr(cores, "_count_free", cores._count_free.__wrapped__)
    create = session.ort.InferenceSession.__init__

    def note_options(self, model, options, **settings):
        entries["options"] = options
        create(self, model, options, **settings)

    monkeypatch.setattr(session.ort.InferenceSession, "__init__", note_options)
    Model(path, device="cpu", offload=OffloadOptions(cpu_threads=threads))
    if spins:
        with pytest.raises(RuntimeError, match="allow_spinning"):
            entries["options"].get_session_config_entry("session.intra_op.allow_spinning")
    else:
        assert entries["options"].get_session_config_entry("session.intra_op.allow_spinning") == "0"
