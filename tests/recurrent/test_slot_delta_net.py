"""A model's SlotDeltaNet, with a decay for each head or for each key, against a float64 formula."""

import numpy as np
import pytest

from support.golden import run_in_place
from support.harness import BF16, F16, F32, assert_close, open_session
from support.recurrence_reference import sigmoid
from support.single_node import ROUNDING, node_model, normal, wide

HEADS, LENGTH = 3, 120
TYPES = [("cpu", F32), *(pytest.param("gpu", dtype, marks=pytest.mark.gpu) for dtype in (BF16, F16))]


class Layer:
    """Two sequences, of which each has a slot."""

    def __init__(self, device, dtype, size, by_key, bound):
        self.device, self.size, self.by_key, self.bound = device, size, by_key, bound
        decays = HEADS * (size if by_key else 1)
        widths = 3 * HEADS * size, decays, HEADS
        self.tokens = [normal((2, LENGTH, width), dtype, width) for width in widths]
        self.a_log, self.bias = F32.type([-1, 0, 1.5]), 3 * normal(decays, F32) - 3
        self.states = np.zeros((2, 4 * (HEADS * size * size // 4 + 2 * (decays + 2 * HEADS * size))), F32)

    def run(self, spans, tentative=(0, 0), replays=(0, 0)):
        x, alpha, beta = (
            np.vstack([both[n, slice(*span)] for n, span in enumerate(spans)]) for both in self.tokens
        )
        starts = np.int32([0, *np.cumsum([end - start for start, end in spans])])
        batch = [starts, np.int32([1, 0]), np.int32(tentative), np.int32(replays)]
        model, feeds = node_model(
            "ai.spillway::SlotDeltaNet",
            [x, self.states, *batch, alpha, beta, self.a_log, self.bias],
            alpha_columns=[0, 1, alpha.shape[1], alpha.shape[1]],
            beta_columns=[0, 1, HEADS, HEADS],
            **{
                "key_heads": HEADS,
                "head_size": self.size,
                "decay_by_key": int(self.by_key),
                "bound": self.bound,
            },
        )
        like = x[:, : HEADS * self.size]
        output, self.states = run_in_place(open_session(model, self.device), self.device, feeds, "in1", like)
        return np.split(output, starts[1:2])

    def expected(self, sequence):
        x, alpha, beta = (wide(both[sequence]) for both in self.tokens)
        query, key, value = x.reshape(LENGTH, 3, HEADS, self.size).swapaxes(0, 1)
        query, key = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (query, key))
        raw, rate = (alpha + self.bias).reshape(LENGTH, HEADS, -1), np.exp(wide(self.a_log))[:, None]
        decays = np.exp(self.bound * sigmoid(rate * raw) if self.bound else -rate * np.logaddexp(0, raw))
        state, outputs = np.zeros((HEADS, self.size, self.size)), []
        for t in range(LENGTH):
            state *= decays[t, :, :, None]
            delta = sigmoid(beta[t, :, None]) * (value[t] - np.einsum("hk,hkv->hv", key[t], state))
            state += key[t, :, :, None] * delta[:, None]
            outputs.append(np.einsum("hk,hkv->hv", query[t], state).ravel() / self.size**0.5)
        return np.array(outputs)


@pytest.mark.parametrize(("device", "dtype"), TYPES)
@pytest.mark.parametrize(
    ("size", "by_key", "bound"), [(128, True, -5.0), (40, True, 0.0), (136, True, -5.0), (128, False, 0.0)]
)
def test_prompts_guesses_and_single_tokens(size, by_key, bound, device, dtype):
    """Some keys forget almost at once. Of six guesses, four and none are accepted."""
    layer = Layer(device, dtype, size, by_key, bound)
    steps = [
        ([(0, 70), (0, 3)], {}),
        ([(70, 76), (3, 9)], {"tentative": (6, 6)}),
        ([(74, 75), (3, 52)], {"replays": (4, 0)}),
        ([(75, 120), (52, 120)], {}),
    ]
    expected = [layer.expected(sequence) for sequence in range(2)]
    for spans, guesses in steps:
        for actual, wanted, span in zip(layer.run(spans, **guesses), expected, spans, strict=True):
            assert_close(actual, wanted[slice(*span)], 2 * ROUNDING[dtype])
