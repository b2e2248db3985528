"""Where a node is held to a float64 formula. ONNX Runtime's CPU provider is there to check the formula."""

import dataclasses

import numpy as np
import pytest

from support import driver
from support.harness import BF16, F16, F32, assert_close, open_plain_session, open_session, run
from support.single_node import FLOATS, ROUNDING, node_model, normal


@dataclasses.dataclass(frozen=True)
class Target:
    place: str  # "runtime", "gpu", or "unaligned": the GPU with guarded tensors that defeat vector loads
    dtype: np.dtype

    def normal(self, shape, seed=0):
        return normal(shape, self.dtype, seed)

    def run(self, operator, inputs, *arguments, **keywords):
        while inputs[-1] is None:  # the runtime crashes on a LayerNormalization whose bias has no name
            inputs = inputs[:-1]
        model, feeds = node_model(operator, inputs, *arguments, **keywords)
        if self.place == "runtime":
            return run(open_plain_session(model), feeds)
        session = open_session(model, "gpu")
        results = run(session, feeds)
        if self.place == "gpu":
            return results

        def place(array):
            return driver.Guarded(array) if array.dtype in FLOATS else driver.Buffer(array)

        inputs = {name: place(array) for name, array in feeds.items()}
        outputs = {o.name: place(np.zeros_like(y)) for o, y in zip(model.graph.output, results, strict=True)}
        session.run_with_iobinding(driver.bind(session, inputs, outputs))
        return [buffer.read() for buffer in outputs.values()]

    def check(self, actual, expected):
        """Within one rounding."""
        assert actual.dtype == self.dtype
        assert_close(actual, expected, ROUNDING[self.dtype])


def on_gpu(dtypes, unaligned=True):
    targets = [Target("gpu", dtype) for dtype in dtypes] + [Target("unaligned", F16)] * unaligned
    return [pytest.param(each, marks=pytest.mark.gpu, id=f"{each.place}-{each.dtype}") for each in targets]


RUNTIME = pytest.param(Target("runtime", F32), id="runtime")
everywhere = pytest.mark.parametrize("target", [RUNTIME, *on_gpu([F32, F16, BF16])])


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def rounded(x, dtype):
    return x.astype(dtype).astype(np.float64)


def far_table(last_rows, rows):
    """A device buffer of `rows` rows, of which only the last ones are written."""
    table = driver.Buffer(np.broadcast_to(last_rows[0], (rows, last_rows.shape[1])), copy=False)
    end = table.address + rows * last_rows[0].nbytes
    driver.call("cuMemcpyHtoD_v2", end - last_rows.nbytes, last_rows.ctypes.data, last_rows.nbytes)
    driver.call("cuStreamSynchronize", 0)
    return table
