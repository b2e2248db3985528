"""ep.cuda.runtime_fusion.*: what is fused, what is not, and that results stay the same."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

from provider.test_loading import in_new_process
from support import driver
from support.harness import AS_WRITTEN, F16, F32, assert_close, make_model, open_session, run
from support.runtime_models import plan, since
from support.single_node import FLOATS, ROUNDING, normal, wide

SWISH, CONV = (f"ep.cuda.runtime_fusion.{name}" for name in ("unit_swish", "causal_conv_with_state"))
BOTH = {SWISH: "1", CONV: "1"}
CHANNELS = 24
SPELLINGS = ["Sigmoid", "Swish", "QuickGelu"]


def node(kind, inputs, output, **attributes):
    return helper.make_node(kind, inputs.split(), [output], **attributes)


def silu_nodes(spelling, x, y, alpha=1.0):
    if spelling == "Sigmoid":
        return [node("Sigmoid", x, "sigmoid"), node("Mul", f"sigmoid {x}", y)]
    return [node(spelling, x, y, alpha=alpha, domain="com.microsoft" if spelling == "QuickGelu" else "")]


def silu(x):
    return x / (1 + np.exp(-x))


def gate_model(spelling, dtype=F32, outputs=("y",), alpha=1.0, up="up"):
    nodes = [*silu_nodes(spelling, "gate", "silu", alpha), node("Mul", f"{up} silu", "y")]
    inputs = dict.fromkeys(["gate", "up"], (dtype, [None, None]))
    return make_model(nodes, inputs, dict.fromkeys(outputs, (dtype, None)), opset=24)


def conv_model(
    dtype=F32, taps=4, dilation=1, bias="reshaped", spelling="Swish", tail="measured", kept=None, **changes
):
    """Returns the model, its weight and its bias."""
    reach = (taps - 1) * dilation
    kept = reach if kept is None else kept
    w, b = normal((CHANNELS, 1, taps), dtype, 1), normal(CHANNELS, dtype, 2)
    numbers = {"two": 2, "kept": kept, "one": [1], "axes": [2], "back": [-kept], "end": [2**63 - 1]}
    constants = {name: np.array(value) for name, value in numbers.items()}
    constants |= {"w": w, "b": b, "b3": b.reshape(1, -1, 1), "form": np.array([1, -1, 1])}
    attributes = {"group": CHANNELS, "dilations": [dilation], "pads": [0, 0]} | changes
    nodes = [
        node("Concat", "past x", "both", axis=2),
        node("Conv", "both w b" if bias == "input" else "both w", "conv", **attributes),
    ]
    if bias == "reshaped":
        nodes.append(node("Reshape", "b form", "addend"))
    if bias in ("reshaped", "added"):
        nodes.append(node("Add", "conv addend" if bias == "reshaped" else "b3 conv", "sum"))
    if spelling:
        nodes += silu_nodes(spelling, nodes[-1].output[0], "y")
    nodes[-1].output[0] = "y"
    if tail == "measured":
        nodes += [
            node("Shape", "both", "shape"),
            node("Gather", "shape two", "length"),
            node("Sub", "length kept", "first"),
            node("Reshape", "first one", "starts"),
            node("Reshape", "length one", "ends"),
        ]
    nodes.append(node("Slice", f"both {'starts ends' if tail == 'measured' else 'back end'} axes", "present"))
    inputs = {"x": (dtype, ["batch", CHANNELS, "tokens"]), "past": (dtype, ["batch", CHANNELS, reach])}
    used = {name: value for name, value in constants.items() if any(name in n.input for n in nodes)}
    model = make_model(nodes, inputs, dict.fromkeys(["y", "present"], (dtype, None)), used, opset=24)
    return model, w, b if bias else 0 * b


def convolve(past, x, w, b, dilation=1):
    both, tokens = wide(np.concatenate([past, x], 2)), x.shape[2]
    taps = (wide(w)[:, :, k] * both[:, :, k * dilation :][:, :, :tokens] for k in range(w.shape[2]))
    return sum(taps) + wide(b)[:, None], both[:, :, tokens:]


def fused(model, config=BOTH):
    return re.findall(r"(\w+) '\w+', fused from (\d+) nodes", plan(model, config, level=AS_WRITTEN))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (gate_model("Sigmoid"), [("SwiGLU", "3")]),
        (gate_model("Swish"), [("SwiGLU", "2")]),
        (gate_model("QuickGelu"), [("SwiGLU", "2")]),
        (gate_model("Swish", alpha=1.5), []),
        (gate_model("Sigmoid", outputs=("y", "sigmoid")), []),
        (gate_model("Sigmoid", outputs=("y", "silu")), [("QuickGelu", "2")]),
        (gate_model("Sigmoid", up="silu"), [("QuickGelu", "2")]),
        (conv_model()[0], [("CausalConvWithState", "11")]),
        (conv_model(bias=None, spelling=None, tail="constant")[0], [("CausalConvWithState", "3")]),
        (conv_model(kept=2)[0], []),
        (conv_model(kept=2, tail="constant")[0], []),
        (conv_model(pads=[1, 0])[0], []),
        (conv_model(strides=[2])[0], []),
    ],
)
def test_only_equal_computations_are_fused(model, expected):
    assert fused(model) == expected


def test_each_key_turns_on_its_own_patterns():
    model = conv_model(spelling="Sigmoid")[0]
    assert fused(model, {}) == []
    assert [kind for kind, _ in fused(model, {SWISH: "1"})] == ["QuickGelu"]
    assert fused(gate_model("Swish"), {CONV: "1"}) == []


def open_fused(model, capfd, kind, **options):
    session = open_session(model, "gpu", BOTH, options, severity=1, level=AS_WRITTEN)
    assert f"nodes into {kind} 'y'" in capfd.readouterr().err
    return session


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_gate(spelling, dtype, capfd):
    session = open_fused(gate_model(spelling, dtype), capfd, "SwiGLU")
    for gate_shape, up_shape in [((5, 33), (5, 33)), ((1, 64), (3, 1)), ((0, 8), (0, 8))]:
        gate, up = normal(gate_shape, dtype), normal(up_shape, dtype, 1)
        assert_close(run(session, {"gate": gate, "up": up})[0], silu(wide(gate)) * wide(up), ROUNDING[dtype])


@pytest.mark.gpu
def test_a_silu_that_others_read_is_fused_alone():
    gate, up = normal((5, 33), F32), normal((5, 33), F32, 1)
    session = open_session(gate_model("Sigmoid", outputs=("y", "silu")), "gpu", BOTH)
    y, alone = run(session, {"gate": gate, "up": up})
    assert_close(alone, silu(wide(gate)), ROUNDING[F32])
    assert_close(y, silu(wide(gate)) * up, ROUNDING[F32])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"taps": 1},
        {"bias": "added", "spelling": "Sigmoid", "dilation": 3},
        {"bias": "input", "tail": "constant"},
        {"bias": None, "spelling": None},
    ],
    ids=str,
)
def test_causal_convolution(form, dtype, capfd):
    model, w, b = conv_model(dtype, **form)
    session, dilation = open_fused(model, capfd, "CausalConvWithState"), form.get("dilation", 1)
    past = normal((2, CHANNELS, (w.shape[2] - 1) * dilation), dtype, 3)
    for tokens in (1, 37):
        x = normal((2, CHANNELS, tokens), dtype, tokens)
        y, present = run(session, {"x": x, "past": past})
        total, state = convolve(past, x, w, b, dilation)
        assert_close(y, silu(total) if form.get("spelling", True) else total, ROUNDING[dtype])
        assert_array_equal(wide(present), state)


def replay_steps(session, w, b):
    """With the state updated in place."""
    past, x = normal((1, CHANNELS, 3), F16), np.zeros((1, CHANNELS, 1), F16)
    state, token, y = driver.Buffer(past), driver.Buffer(x), driver.Buffer(x)
    binding = driver.bind(session, {"x": token, "past": state}, {"y": y, "present": state})
    for step in range(5):
        token.write(x := normal(x.shape, F16, step))
        session.run_with_iobinding(binding)
        total, past = convolve(past, x, w, b)
        assert_close(y.read(), silu(total), ROUNDING[F16])


@pytest.mark.gpu
@since(26)
def test_a_fused_node_is_replayed(capfd):
    model, w, b = conv_model(F16)
    replay_steps(open_fused(model, capfd, "CausalConvWithState", enable_cuda_graph="1"), w, b)


def under_the_cuda_name():
    """With the runtime's own optimizers on."""
    import onnxruntime as ort

    def open_as_cuda(model, **provider_options):
        options = ort.SessionOptions()
        for key, value in (BOTH | {"session.disable_cpu_ep_fallback": "1"}).items():
            options.add_session_config_entry(key, value)
        providers = [("CUDAExecutionProvider", provider_options)]
        return ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)

    gate, up = normal((5, 33), F16), normal((5, 33), F16, 1)
    (y,) = open_as_cuda(gate_model("Sigmoid", F16)).run(None, {"gate": gate, "up": up})
    assert_close(y, silu(wide(gate)) * wide(up), ROUNDING[F16])
    model, w, b = conv_model(F16)
    replay_steps(open_as_cuda(model, enable_cuda_graph="1"), w, b)


@pytest.mark.gpu
@since(26)
def test_fusion_under_the_cuda_name(capfd):
    in_new_process(
        "import onnxruntime, onnxruntime_ep_spillway as s, provider.test_fusion as t;"
        "s.register_as_cuda();"
        "onnxruntime.set_default_logger_severity(1); t.under_the_cuda_name()"
    )
    assert re.findall(r"nodes into (\w+)", capfd.readouterr().err) == ["SwiGLU", "CausalConvWithState"]
