"""Recorded outputs of onnxruntime-gpu 1.32.0 on an H100, in ONNX's backend test layout."""

import functools
import json
import tarfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from support import driver
from support.harness import assert_close, open_session, run, to_value


@functools.cache
def _files(archive_name):
    with tarfile.open(Path(__file__).parents[1] / "data" / f"{archive_name}-golden.tar.xz") as archive:
        return {Path(each.name): archive.extractfile(each).read() for each in archive if each.isfile()}


def golden_cases(archive_name):
    return sorted(path.parent.name for path in _files(archive_name) if path.name == "model.onnx")


def load_golden(archive_name, name):
    """The model, its entry in the manifest, and each step's feeds, outputs and masks of what to ignore."""
    files = _files(archive_name)
    model = onnx.load_from_string(files[Path(name, "model.onnx")])

    def tensors(folder, kind, values):
        paths = {value.name: folder / f"{kind}_{i}.pb" for i, value in enumerate(values)}
        return {
            key: numpy_helper.to_array(onnx.load_tensor_from_string(files[path]))
            for key, path in paths.items()
            if path in files
        }

    graph = model.graph
    steps = [
        (
            tensors(at, "input", graph.input),
            tensors(at, "output", graph.output),
            tensors(at, "ignore", graph.output),
        )
        for at in sorted({path.parent for path in files if path.parent.parent == Path(name)})
    ]
    assert steps
    return model, json.loads(files[Path("manifest.json")])["cases"][name], steps


def run_on_buffers(session, feeds, like, aliases=None, host=()):
    """Runs with every tensor but those named in `host` in a device buffer of its own size. `like` gives each
    output's type and shape, and `aliases` the input whose buffer it shares."""
    inputs = {name: driver.Buffer(value) for name, value in feeds.items() if name not in host}
    outputs = {
        name: inputs[aliases[name]] if name in (aliases or {}) else driver.Buffer(np.full_like(value, 111))
        for name, value in like.items()
    }
    binding = driver.bind(session, inputs, outputs)
    on_host = {name: to_value(feeds[name]) for name in host if name in feeds}
    for name, value in on_host.items():
        binding.bind_ortvalue_input(name, value)
    session.run_with_iobinding(binding)
    return {name: buffer.read() for name, buffer in outputs.items()}


def run_in_place(session, device, feeds, changed, like):
    """For a node that writes to the inputs `changed`. Returns its output, shaped `like`, and those inputs."""
    if device == "cpu":
        feeds = feeds | {name: feeds[name].copy() for name in changed.split()}
        return run(session, feeds)[0], *(feeds[name] for name in changed.split())
    inputs = {name: driver.Buffer(value) for name, value in feeds.items()}
    output = driver.Buffer(np.full_like(like, 111))
    session.run_with_iobinding(driver.bind(session, inputs, {"out0": output}))
    return output.read(), *(inputs[name].read() for name in changed.split())


def check_golden(archive_name, name, bound=0.03, decode=np.asarray):
    """`decode` turns an output into numbers."""
    model, entry, steps = load_golden(archive_name, name)
    session = open_session(model, "gpu")
    for feeds, expected, ignored in steps:
        actual = run_on_buffers(session, feeds, expected, entry["aliases"], entry.get("host", ()))
        for key, value in expected.items():
            kept = ~ignored.get(key, np.zeros(value.shape, bool))
            assert_close(decode(actual[key][kept]), decode(value[kept]), bound)
