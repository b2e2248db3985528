"""RNN, GRU and LSTM on the GPU, against ONNX Runtime's CPU provider."""

import numpy as np
import pytest

from support.dense import check, every_float, on_gpu
from support.harness import F32
from support.single_node import normal

pytestmark = pytest.mark.gpu

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, DEPTH, SIZE = 7, 5, 19, 24
every_layer = pytest.mark.parametrize("layer", GATES)
# Two products, their sum and the state are rounded at each step, and the state forgets older errors.
ROUNDINGS = 6


def case(layer, dtype=F32, directions=1, lengths=None):
    width, is_lstm = GATES[layer] * SIZE, layer == "LSTM"
    weights = [normal((directions, width, n), F32, n) / n**0.5 / 2 for n in (DEPTH, SIZE)]
    inputs = [normal((STEPS, BATCH, DEPTH), dtype), *(w.astype(dtype) for w in weights)]
    inputs += [normal((directions, 2 * width), dtype, 1), lengths and np.int32(lengths)]
    inputs += [normal((directions, BATCH, SIZE), dtype, seed) for seed in range(2, 3 + is_lstm)]
    inputs += [normal((directions, 3 * SIZE), dtype, 4)] * is_lstm
    return layer, inputs, [dtype] * (2 + is_lstm)


@every_layer
@every_float
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [7, 1, 4, 7, 2]], ids=str)
def test_directions_and_lengths(layer, dtype, direction, lengths):
    directions = 1 + (direction == "bidirectional")
    check(*case(layer, dtype, directions, lengths), ROUNDINGS, hidden_size=SIZE, direction=direction)


@pytest.mark.parametrize(
    ("layer", "attributes"),
    [
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"linear_before_reset": 1}),
        (
            "GRU",
            {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]},
        ),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"clip": 0.7}),
    ],
    ids=str,
)
def test_attributes(layer, attributes):
    check(*case(layer), ROUNDINGS, hidden_size=SIZE, **attributes)


@every_layer
@pytest.mark.parametrize("length", [-1, STEPS + 1])
def test_a_bad_length_is_an_error(layer, length):
    with pytest.raises(Exception, match=f"sequence is {length},"):
        on_gpu(*case(layer, lengths=[1, 2, length, 3, 4]), hidden_size=SIZE)
