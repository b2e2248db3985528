"""SpeculativePrefixCommit. Everything is an integer, so every comparison is exact."""

import ctypes
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from support import driver
from support.golden import _files, golden_cases, load_golden
from support.harness import open_session, run
from support.single_node import node_model

gpu = pytest.mark.gpu
GOLDEN = [name for name in golden_cases("verify") if name.startswith("prefix_commit")]
PENDING, LENGTH, MUTED, SEQUENCE, ERRORS, ACCEPTED, CACHED = 0, 1, 3, 4, 5, 6, 7
RECORDS = 4


def commit(predicted, fed, status, control, context, prefixes, ring):
    """Of valid requests. Updates `ring` [requests, records, 8]."""
    control, context, cached = control.copy(), context.copy(), np.zeros(len(control), np.int32)
    status = np.bitwise_or.reduce(status)
    for request in np.flatnonzero(control[:, MUTED] == 0):
        words, tokens = control[request], np.atleast_2d(predicted)[request]
        accepted = int(np.cumprod(tokens[:-1] == fed[request, 1 : len(tokens)]).sum())
        cached[request], context[request] = words[CACHED], prefixes[request].reshape(-1, 2)[accepted]
        words[[PENDING, ACCEPTED]] = tokens[accepted], accepted
        words[[LENGTH, CACHED, SEQUENCE]] += [accepted + 1, accepted + 1, 1]
        words[ERRORS] |= 2 * bool(status)
        t = np.pad(tokens, (0, 8 - len(tokens)))
        low = [words[SEQUENCE], t[0], t[1], accepted, status, words[PENDING], words[LENGTH], t[2]]
        high = np.array([0, t[4], t[5], t[6], 0, t[7], 0, t[3]])
        ring[request, (words[SEQUENCE] - 1) % ring.shape[1]] = low | high << 32
    return [cached, control, context]


def draw(rng, requests, rows, spare=0):
    """Request r has its first wrong token at r % rows, and right ones after it. The last is muted."""
    predicted = rng.integers(0, 2**31, (requests, rows))
    fed = np.pad(predicted[:, :-1], ((0, 0), (1, spare)))
    fed[np.arange(requests), (np.arange(requests) + 1) % rows] += 1
    control = rng.integers(0, 1000, (requests, 16))
    control[:, [MUTED, ERRORS]] = 0
    control[max(requests - 1, 1) :, MUTED] = 1
    context, prefixes = (rng.integers(0, 2**40, (requests, size)) for size in (2, 2 * (rows + spare)))
    return [predicted, fed, np.zeros(3, np.int32), control, context, prefixes]


class Step:
    """A session with all its tensors on the device."""

    def __init__(self, inputs, rows, in_place=True, ring=None, **provider_options):
        requests = len(inputs[3])
        self.ring = driver.Buffer(np.zeros((requests, RECORDS, 8), np.int64))
        model, feeds = model_of([*inputs, np.array([ring or self.ring.address, RECORDS])], rows)
        self.session = open_session(model, "gpu", provider_options=provider_options)
        self.inputs = [driver.Buffer(value) for value in feeds.values()]
        states = self.inputs[3:5] if in_place else [driver.Buffer(-1 - value) for value in inputs[3:5]]
        self.outputs = [driver.Buffer(np.full(requests, -1, np.int32)), *states]
        outputs = {f"out{i}": buffer for i, buffer in enumerate(self.outputs)}
        self.binding = driver.bind(self.session, dict(zip(feeds, self.inputs, strict=True)), outputs)

    def __call__(self):
        self.session.run_with_iobinding(self.binding)
        return [buffer.read() for buffer in (*self.outputs, self.ring)]


def model_of(inputs, rows):
    types = [np.int32, np.int64, np.int64]
    return node_model("com.microsoft::SpeculativePrefixCommit", inputs, types, head_rows=rows)


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def golden_steps(name):
    """Each step's inputs without `ptrs`, and its outputs, followed by the ring if it has one."""
    _, entry, steps = load_golden("verify", name)
    for index, (feeds, outputs, _) in enumerate(steps):
        rings = [_files("verify")[Path(name, f"test_data_set_{index}", "ring.pb")]] if entry["ring"] else []
        rings = [numpy_helper.to_array(onnx.load_tensor_from_string(ring)) for ring in rings]
        yield list(feeds.values())[:-1], [*outputs.values(), *rings]


@pytest.mark.parametrize("name", [name for name in GOLDEN if "null" not in name])
def test_the_formula_gives_the_golden_outputs(name):
    for inputs, expected in golden_steps(name):
        ring = np.zeros_like(expected[-1])
        assert_same([*commit(*inputs, ring), ring], expected)


@gpu
@pytest.mark.parametrize("name", GOLDEN)
def test_golden(name):
    for inputs, expected in golden_steps(name):
        step = Step(inputs, inputs[0].shape[1], in_place=False)
        if len(expected) == 3:
            step.inputs[6].write([0, RECORDS])
        assert_same(step()[: len(expected)], expected)


@gpu
@pytest.mark.parametrize(("requests", "rows", "spare"), [(1, 3, 0), (5, 4, 3), (7, 5, 0), (300, 8, 1)])
@pytest.mark.parametrize("in_place", [False, True])
def test_every_accepted_length(rng, requests, rows, spare, in_place):
    inputs = draw(rng, requests, rows, spare)
    inputs[0] = inputs[0][0] if requests == 1 else inputs[0]
    inputs[2] = (
        (np.arange(70) % 33 == 32).astype(np.int32) << np.arange(70, dtype=np.int32) % 7
        if spare
        else inputs[2]
    )
    ring = np.zeros((requests, RECORDS, 8), np.int64)
    assert_same(Step(inputs, rows, in_place)(), [*commit(*inputs, ring), ring])


@gpu
def test_a_replayed_graph_advances_once_a_run_and_wraps_the_ring(rng):
    inputs, ring = draw(rng, 9, 7), np.zeros((9, RECORDS, 8), np.int64)
    step = Step(inputs, 7, enable_cuda_graph="1")
    for turn in range(2 * RECORDS + 1):
        inputs[:2] = (np.roll(each, turn, 0) for each in draw(rng, 9, 7)[:2])
        step.inputs[0].write(inputs[0])
        step.inputs[1].write(inputs[1])
        expected = commit(*inputs, ring)
        assert_same(step(), [*expected, ring])
        inputs[3:5] = expected[1:]


@gpu
def test_the_ring_may_be_pinned_host_memory(rng):
    inputs, ring = draw(rng, 4, 3), np.zeros((4, RECORDS, 8), np.int64)
    address = driver.create("cuMemAllocHost_v2", ring.nbytes)
    ctypes.memset(address, 0, ring.nbytes)
    Step(inputs, 3, ring=address)()
    commit(*inputs, ring)
    assert ctypes.string_at(address, ring.nbytes) == ring.tobytes()
    driver.call("cuMemFreeHost", address)


def assert_rejected(step, inputs, flag):
    """The first request only gets the flag and is muted; the second was muted already."""
    control = inputs[3].copy()
    control[0, [MUTED, ERRORS]] = 1, flag
    assert_same(step(), [np.zeros(2, np.int32), control, inputs[4], np.zeros((2, RECORDS, 8), np.int64)])


@gpu
@pytest.mark.parametrize(
    ("word", "value", "flag"),
    [
        (LENGTH, -1, 4),
        (LENGTH, 2**63 - 2, 4),
        (CACHED, -1, 4),
        (CACHED, 2**31, 4),
        (SEQUENCE, -1, 16),
        (SEQUENCE, 2**63 - 1, 16),
    ],
)
def test_a_bad_state_is_left_untouched(rng, word, value, flag):
    inputs = draw(rng, 2, 4)
    inputs[3][:, word] = value
    assert_rejected(Step(inputs, 4), inputs, flag)


@gpu
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_only_a_muted_request_may_have_other_rows(rng, rows):
    inputs = draw(rng, 2, rows, spare=3)
    assert_rejected(Step(inputs, 4), inputs, 4)


@gpu
@pytest.mark.parametrize(("offset", "records"), [(4, RECORDS), (0, 0), (0, -1), (0, 2**57)])
def test_a_bad_ring_is_not_written(rng, offset, records):
    inputs = draw(rng, 2, 4)
    step = Step(inputs, 4)
    step.inputs[6].write([step.ring.address + offset, records])
    assert_rejected(step, inputs, 16)


@gpu
@pytest.mark.parametrize(
    ("index", "name"), [(1, "input_ids"), (3, "ctl"), (4, "ctx_commit"), (5, "prefixes"), (6, "ptrs")]
)
def test_a_short_input_is_refused(rng, index, name):
    inputs = [*draw(rng, 2, 4), np.zeros(2, np.int64)]
    inputs[index] = inputs[index][..., :-1]
    model, feeds = model_of(inputs, 4)
    with pytest.raises(Exception, match=f"{name} must"):
        run(open_session(model, "gpu"), feeds)


@gpu
def test_states_that_overlap_in_part_are_refused(rng):
    step = Step(draw(rng, 2, 4), 4)
    shifted = driver.Guarded(np.zeros((2, 2)))
    shifted.dtype = np.dtype(np.int64)
    driver.bind(step.session, {"in4": shifted}, {}, step.binding)
    shifted.address += 8
    driver.bind(step.session, {}, {"out2": shifted}, step.binding)
    with pytest.raises(Exception, match="overlaps ctx_commit"):
        step()
