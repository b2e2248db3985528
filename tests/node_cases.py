"""ONNX's own node cases.

Making them takes half a minute, which each worker of a parallel run would spend again. So
`python tests/node_cases.py FILE` stores them, and the tests read the file that SPILLWAY_NODE_CASES names.
"""

import functools
import lzma
import os
import pickle
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    by_operator = defaultdict(list)
    for case in cases:
        node, *others = case.model.graph.node
        if not others and not node.domain and "_expanded" not in case.name:
            data = [[list(map(as_array, values)) for values in pair] for pair in case.data_sets]
            by_operator[node.op_type].append(
                (case.name, case.model.SerializeToString(), data, case.rtol, case.atol)
            )
    return by_operator


@functools.cache
def node_cases():
    """For each operator, a list of: name, serialized model, pairs of inputs and outputs, rtol, atol."""
    stored = os.environ.get("SPILLWAY_NODE_CASES")
    return pickle.loads(lzma.decompress(Path(stored).read_bytes())) if stored else collect()


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(lzma.compress(pickle.dumps(collect()), preset=1))
