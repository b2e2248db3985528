"""Holds one node on the GPU to ONNX Runtime's CPU provider, which gets the same values in float32."""

import numpy as np
import onnxruntime as ort
import pytest

from support import driver
from support.harness import BF16, F16, F32, assert_close, open_session, run
from support.single_node import FLOATS, ROUNDING, node_model

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
EXACT = {"use_tf32": "0"}


def on_cpu(operator, inputs, output_types=None, **attributes):
    def widen(dtype):
        return F32 if dtype in (F16, BF16) else dtype

    inputs = [x if x is None else np.asarray(x, widen(x.dtype)) for x in inputs]
    model, feeds = node_model(
        operator, inputs, output_types and [widen(t) for t in output_types], **attributes
    )
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def on_gpu(operator, inputs, output_types=None, options=EXACT, config=None, **attributes):
    model, feeds = node_model(operator, inputs, output_types, **{"opset": 22} | attributes)
    return run(open_session(model, "gpu", config, options), feeds)


def replayed(operator, inputs, expected, options=EXACT, config=None, **attributes):
    """The output of a CUDA graph that was captured on zeros, with guarded tensors that are not aligned."""
    model, feeds = node_model(operator, inputs, **{"opset": 22} | attributes)
    session = open_session(model, "gpu", config, options | {"enable_cuda_graph": "1"})
    buffers = {name: driver.Guarded(np.zeros_like(x)) for name, x in feeds.items()}
    output = driver.Guarded(np.zeros(expected.shape, inputs[0].dtype))
    binding = driver.bind(session, buffers, {"out0": output})
    session.run_with_iobinding(binding)
    for name, x in feeds.items():
        buffers[name].whole.write(np.pad(x.ravel(), driver.Guarded.GUARD, constant_values=np.nan))
    session.run_with_iobinding(binding)
    return output.read()


def check(operator, inputs, output_types=None, roundings=2, options=EXACT, config=None, **attributes):
    """In float32, the roundings stand for the order of the sums on either side."""
    expected = on_cpu(operator, inputs, output_types, **attributes)
    actual = on_gpu(operator, inputs, output_types, options, config, **attributes)
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.dtype in FLOATS:
            assert_close(ours, theirs, roundings * ROUNDING[ours.dtype])
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def check_replay(operator, inputs, roundings=2, options=EXACT, config=None, **attributes):
    (expected,) = on_cpu(operator, inputs, **attributes)
    actual = replayed(operator, inputs, expected, options, config, **attributes)
    assert_close(actual, expected, roundings * ROUNDING[actual.dtype])
