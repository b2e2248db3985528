"""One node of an operator with a state, and the ways to check it against its float64 formula."""

import dataclasses

import numpy as np
from onnx import helper, numpy_helper

from support import driver
from support.golden import load_golden, run_on_buffers
from support.harness import assert_close, open_plain_session, open_session, run
from support.single_node import ROUNDING, node_model


def starts_of(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def window_of(states, window):
    """`states` are the past one and those after each token. Returns the operator's present state."""
    recent = states[1:][-window:] or states
    return np.stack([np.zeros_like(states[0])] * (window - len(recent)) + recent) if window else states[-1]


@dataclasses.dataclass
class Call:
    """`formula` takes the inputs and attributes, and gives NaN where an output is unspecified."""

    operator: str
    formula: object
    inputs: list
    output_types: list
    attributes: dict
    state_input: int | None = None
    host: tuple = ()

    def model(self, **keywords):
        return node_model(
            f"com.microsoft::{self.operator}", self.inputs, self.output_types, **self.attributes, **keywords
        )

    def expected(self):
        return self.formula(*self.inputs, **self.attributes)[: len(self.output_types)]

    def run(self):
        model, feeds = self.model()
        return run(open_session(model, "gpu"), feeds)

    def check_formula(self):
        """Against ONNX Runtime's CPU kernel."""
        model, feeds = self.model()
        session = open_plain_session(model)
        for actual, expected in zip(run(session, feeds), self.expected(), strict=True):
            assert_specified(actual, expected, 1e-5)

    def check(self, summing=3e-6):
        """On the GPU, with separate states and with one. `summing` is allowed on top of one rounding."""
        model, feeds = self.model()
        session, expected = open_session(model, "gpu"), self.expected()
        like = {f"out{i}": np.zeros(x.shape, self.output_types[i]) for i, x in enumerate(expected)}
        separate = run_on_buffers(session, feeds, like, host=self.host)
        for actual, wanted in zip(separate.values(), expected, strict=True):
            assert_specified(actual, wanted, ROUNDING[actual.dtype] + summing)
        if (state := f"in{self.state_input}") in feeds and "out1" in like:
            in_place = run_on_buffers(session, feeds, like, {"out1": state}, self.host)
            assert all(in_place[name].tobytes() == separate[name].tobytes() for name in like)
        return list(separate.values())

    def check_replays(self, changes):
        """Replays one graph with the state in place. Each of `changes` maps input numbers to new values."""
        model, feeds = self.model()
        session = open_session(model, "gpu", provider_options={"enable_cuda_graph": "1"})
        inputs = {name: driver.Buffer(value) for name, value in feeds.items()}
        output = driver.Buffer(self.expected()[0].astype(self.output_types[0]))
        state = inputs[f"in{self.state_input}"]
        binding = driver.bind(session, inputs, {"out0": output, "out1": state})
        for change in changes:
            for index, value in change.items():
                self.inputs[index] = value
                inputs[f"in{index}"].write(value)
            session.run_with_iobinding(binding)
            for buffer, expected in zip((output, state), self.expected(), strict=True):
                assert_close(buffer.read(), expected, ROUNDING[buffer.dtype] + 3e-6)
            self.inputs[self.state_input] = state.read()


def assert_specified(actual, expected, bound):
    assert actual.shape == expected.shape
    specified = ~np.isnan(expected)
    assert specified.any() or expected.size == 0
    assert_close(actual[specified], expected[specified], bound)


def check_formula_on_golden(formula, name):
    model, _, steps = load_golden("recurrence", name)
    (node,) = model.graph.node
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    attributes = {a.name: a.s.decode() if a.s else helper.get_attribute_value(a) for a in node.attribute}
    for feeds, recorded, _ in steps:
        results = formula(*((constants | feeds).get(each) for each in node.input), **attributes)
        for output, expected in zip(node.output, results, strict=False):
            assert_specified(recorded[output], expected, 0.01)
