"""One node of a sparse attention operator, and the ways to check it."""

import dataclasses

import numpy as np
from onnx import helper, numpy_helper

from support import driver, sparse_reference
from support.golden import load_golden, run_on_buffers
from support.harness import F32, assert_close, make_model, open_session
from support.single_node import ROUNDING, wide

DENSE, PACKED = "SparseAttentionIndexer", "PackedSparseAttentionIndexer"
MERGE, DYNAMIC, PAGED = f"{PACKED}Merge", "DynamicSparseAttention", "SparsePagedAttention"
# The formula, and the names of the inputs and outputs.
OPERATORS = {
    DENSE: (
        sparse_reference.dense_indexer,
        "q k q_norm k_norm cos sin mask past_key gate bias mixing positions past_length buffer",
        "chosen present_key buffer_out",
    ),
    PACKED: (
        sparse_reference.packed_indexer,
        "q k q_norm k_norm cos sin starts past gate bias mixing positions state buffer gate_buffer lengths "
        "capture active mode merged merged_counts merged_status",
        "chosen counts state_out buffer_out gate_buffer_out lengths_out state_update share_status "
        "state_status",
    ),
    MERGE: (
        sparse_reference.merge,
        "base base_counts rows first end more more_counts",
        "chosen counts status",
    ),
    DYNAMIC: (
        sparse_reference.dynamic_attention,
        "q k v past_k past_v aux_k aux_v chosen counts last total cos sin positions q_norm k_norm sink "
        "committed k_scale v_scale",
        "y present_k present_v validation",
    ),
    PAGED: (
        sparse_reference.paged_attention,
        "q k v k_cache v_cache starts past pages slots chosen counts aux_k aux_v aux_lengths cos sin sink "
        "q_norm k_norm k_scale v_scale",
        "y k_cache_out v_cache_out",
    ),
}
ON_HOST = ("total", "mode")
# The scores' operands have 16 bits, so closer ones than this share of the largest may swap.
TIE = 1e-4


def _slots(names, given):
    slots = [name if name in given else "" for name in names.split()]
    while not slots[-1]:
        slots.pop()
    return slots


@dataclasses.dataclass
class Node:
    operator: str
    x: dict
    attributes: dict
    types: dict  # of the outputs

    def formula(self, stored=None):
        return OPERATORS[self.operator][0](self.x, self.attributes, stored)

    def model(self):
        _, inputs, outputs = OPERATORS[self.operator]
        node = helper.make_node(
            self.operator,
            _slots(inputs, self.x),
            _slots(outputs, self.types),
            domain="com.microsoft",
            **self.attributes,
        )
        declared = {name: (value.dtype, value.shape) for name, value in self.x.items()}
        for name in declared.keys() & {"past_k", "past_v"}:  # or the runtime infers that they cannot grow
            dtype, (batch, heads, _, size) = declared[name]
            declared[name] = dtype, (batch, heads, None, size)
        return make_model([node], declared, {name: (dtype, None) for name, dtype in self.types.items()})

    def like(self):
        expected = self.formula()
        return {name: np.zeros(expected[name].shape, dtype) for name, dtype in self.types.items()}

    def states(self, like):
        """The outputs that can share an input's buffer."""
        inputs = {name: name.removesuffix("_out").replace("present", "past") for name in like}
        return {
            out: name
            for out, name in inputs.items()
            if name != out and name in self.x and self.x[name].shape == like[out].shape
        }

    def run(self, like=None, in_place=True):
        like = like or self.like()
        session = open_session(self.model(), "gpu")
        return run_on_buffers(session, self.x, like, self.states(like) if in_place else {}, ON_HOST)

    def compare(self, actual, roundings=1):
        expected = self.formula(
            actual if self.types.keys() >= {"present_k"} or self.operator != DYNAMIC else None
        )
        for name, value in actual.items():
            wanted = expected[name]
            assert value.shape == wanted.shape, name
            if name == "chosen" and "scores" in expected:
                assert_same_choice(value, wanted, expected["scores"])
            elif value.dtype == np.int32:
                np.testing.assert_array_equal(value, wanted, name)
            elif value.dtype == np.int8:
                assert abs(value - wanted).max() <= 0.5001, name
            else:
                assert name != "y" or np.isfinite(wanted).all()
                known, infinite = np.isfinite(wanted), np.isinf(wanted)
                np.testing.assert_array_equal(value[infinite], wanted[infinite], name)
                bound = (
                    ROUNDING[value.dtype] * (2 if name == "y" else 3 if value.dtype == F32 else 1) * roundings
                )
                assert_close(value[known], wanted[known], bound)

    def check(self, roundings=1):
        """With the states in place, and apart."""
        like = self.like()
        actual = self.run(like)
        self.compare(actual, roundings)
        apart = self.run(like, in_place=False)
        assert all(apart[name].tobytes() == actual[name].tobytes() for name in like)
        return actual

    def check_replays(self, steps):
        """Replays one graph with the states in place. Each of `steps` gives some inputs new values."""
        session = open_session(self.model(), "gpu", provider_options={"enable_cuda_graph": "1"})
        like = self.like()
        states = self.states(like)
        inputs = {name: driver.Buffer(value) for name, value in self.x.items() if name not in ON_HOST}
        outputs = {
            name: inputs[states[name]] if name in states else driver.Buffer(like[name]) for name in like
        }
        binding = driver.bind(session, inputs, outputs)
        for name in self.x.keys() & ON_HOST:
            binding.bind_cpu_input(name, self.x[name])
        for step in steps:
            self.x |= step
            for name, value in step.items():
                inputs[name].write(value)
            session.run_with_iobinding(binding)
            actual = {name: buffer.read() for name, buffer in outputs.items()}
            self.compare(actual)
            self.x |= {name: actual[out] for out, name in states.items()}
        return actual


def assert_same_choice(actual, expected, scores):
    width = expected.shape[-1]
    for ours, theirs, score in zip(
        actual.reshape(-1, width), expected.reshape(-1, width), scores, strict=True
    ):
        differs = ours != theirs
        if differs.any():
            assert min(ours[differs].min(), theirs[differs].min()) >= 0, (ours, theirs)
            assert len(set(ours[ours >= 0])) == (theirs >= 0).sum()
            assert abs(score[ours[differs]] - score[theirs[differs]]).max() <= TIE * np.nanmax(abs(score))


def _assert_recorded(actual, recorded, ignored):
    for name, value in recorded.items():
        kept = ~ignored.get(name, np.zeros(value.shape, bool))
        if value.dtype == np.int32:
            np.testing.assert_array_equal(actual[name][kept], value[kept], name)
        else:
            assert_close(wide(actual[name])[kept], value[kept], 0.02 if value.dtype == np.int8 else 0.012)


def check_golden(archive, name, device):
    """`device` is "gpu", or "formula" to check that."""
    model, entry, steps = load_golden(archive, name)
    (node,) = model.graph.node
    formula, inputs, outputs = OPERATORS[node.op_type]
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    attributes = {a.name: a.s.decode() if a.s else helper.get_attribute_value(a) for a in node.attribute}
    session = open_session(model, "gpu") if device == "gpu" else None
    for feeds, recorded, ignored in steps:
        if session:
            actual = run_on_buffers(session, feeds, recorded, entry["aliases"], entry.get("host", ()))
        else:
            x = {
                ours: (constants | feeds)[theirs]
                for ours, theirs in zip(inputs.split(), node.input, strict=False)
                if theirs
            }
            y = formula(x, attributes)
            actual = {
                theirs: y[ours] for ours, theirs in zip(outputs.split(), node.output, strict=False) if theirs
            }
        _assert_recorded(actual, recorded, ignored)
