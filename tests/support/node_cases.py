"""ONNX's own node cases.

Making them takes half a minute, which each worker of a parallel run would spend again. So
`python tests/support/node_cases.py FILE` stores them, and the tests read the file that SPILLWAY_NODE_CASES
names.
"""

import functools
import lzma
import os
import pickle
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


class Case(NamedTuple):
    name: str
    operator: str | None  # if it is one standard node
    model: bytes
    data: list  # pairs of inputs and outputs
    rtol: float
    atol: float


def collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        node, *others = case.model.graph.node
        operator = None if others or node.domain or "_expanded" in case.name else node.op_type
        data = [[list(map(as_array, values)) for values in pair] for pair in case.data_sets]
        yield case.name, operator, case.model.SerializeToString(), data, case.rtol, case.atol


@functools.cache
def all_node_cases():
    stored = os.environ.get("SPILLWAY_NODE_CASES")
    rows = pickle.loads(lzma.decompress(Path(stored).read_bytes())) if stored else collect()
    return [Case(*row) for row in rows]


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(lzma.compress(pickle.dumps(list(collect())), preset=1))
