"""The hyper-connection operators, against formulas that the CPU provider and transformers confirm."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from support import driver
from support.golden import check_golden, golden_cases, load_golden
from support.harness import BF16, F16, F32, assert_close, open_session, run
from support.recurrence_reference import sigmoid
from support.single_node import FLOATS, ROUNDING, node_model, normal, wide

gpu = pytest.mark.gpu
GOLDEN = [name for name in golden_cases("verify") if name.startswith("hyper_connection")]
QWEN = {"num_branches": 4, "silu_alpha": 0.25, "reduction_scale": 0.25, "gate_div": 4.0, "gate_mul": 2.0}
# The streams' leading axes, branches and width, whether they are flattened, and the gates' last axes.
MIXES = [
    ((2, 3), 4, 64, False, (4,)),
    ((5,), 4, 1028, True, (4, 1)),
    ((), 3, 7, False, (3, 7)),
    ((37,), 9, 12, True, (9, 12)),
    ((2,), 1, 131, True, (1,)),
]


def mix_case(kind, leading, branches, width, flat, gate_axes, dtype=F32, gate_type=F32, mixing=False):
    """The model, its feeds and the formula's result."""
    x, gates = normal((*leading, branches, width), dtype), normal((*leading, *gate_axes), gate_type, 1)
    streams, factors = x.reshape(*leading, -1) if flat else x, wide(gates).reshape(*leading, branches, -1)
    attributes = {"num_branches": branches} if flat else {}
    if kind == "Pre":
        inputs, expected = [streams, gates], 0.375 * (wide(x) * factors).sum(-2)
        attributes["reduction_scale"] = 0.375
    else:
        block, matrix = (
            normal((*leading, width), dtype, 2),
            normal((*leading, branches, branches), gate_type, 3),
        )
        mixed = wide(matrix).swapaxes(-1, -2) @ wide(x) if mixing else wide(x)
        inputs = [streams, block, gates, *[matrix] * mixing]
        expected = (mixed + factors * wide(block)[..., None, :]).reshape(streams.shape)
    return *node_model(f"com.microsoft::HyperConnection{kind}Mix", inputs, **attributes), expected


def mix_cases(*types):
    for shape in MIXES:
        yield mix_case("Pre", *shape, *types)
        yield mix_case("Post", *shape, *types)
        yield mix_case("Post", *shape, *types, mixing=True)
    yield mix_case("Pre", (3,), 2, 8, True, (16,), *types)


def test_the_formulas_of_the_mixes_are_those_of_the_cpu_provider():
    for model, feeds, expected in mix_cases():
        session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        assert_close(run(session, feeds)[0], expected, 1e-6)


@gpu
@pytest.mark.parametrize("gate_type", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_mixes(dtype, gate_type):
    for model, feeds, expected in mix_cases(dtype, gate_type):
        assert_close(run(open_session(model, "gpu"), feeds)[0], expected, ROUNDING[dtype])


def low_rank_mix(
    streams, scale, down, up, inject, block=None, gates=None, *, num_branches, dtype=np.float64,
    epsilon=1e-5, silu_alpha=1, reduction_scale=1, gate_div=1, gate_mul=1,
):  # fmt: skip
    """Each step is rounded to `dtype`."""

    def rounded(value):
        return wide(value.astype(dtype))

    x = wide(streams).reshape(*streams.shape[:-1], num_branches, -1)
    if block is not None:
        x = rounded(x + wide(gates)[..., None] * wide(block)[..., None, :])
    normalized = (x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)).reshape(streams.shape)
    normalized = rounded(normalized * wide(scale))
    z = rounded(silu_alpha * rounded(normalized @ wide(down)))
    weights = rounded(sigmoid(rounded(rounded(z * rounded(sigmoid(z))) @ wide(up))))
    injected = rounded(sigmoid(rounded(rounded(normalized @ wide(inject)) / gate_div)))
    mixed = reduction_scale * (normalized * weights).reshape(x.shape).sum(-2)
    return [rounded(mixed), rounded(injected * gate_mul), x.reshape(streams.shape)]


def draw(leading, branches, width, rank, dtype, previous=True):
    features = branches * width
    shapes = [(*leading, features), features, (features, rank), (rank, features), (features, branches)]
    shapes += [(*leading, width), (*leading, branches)] * previous
    gains = [1, 1, 4 / features**0.5, 2 / rank**0.5, 2 / features**0.5, 1, 1]
    return [(normal(shape, F32, seed) * gains[seed]).astype(dtype) for seed, shape in enumerate(shapes)]


def low_rank_model(inputs, outputs=3, **attributes):
    return node_model(
        "com.microsoft::HyperConnectionLowRankMix", inputs, [inputs[0].dtype] * outputs, **attributes
    )


def assert_formula(outputs, inputs, **attributes):
    """With the same roundings, only sums that fall near a boundary differ, each by one step."""
    dtype = inputs[0].dtype
    for actual, expected in zip(outputs, low_rank_mix(*inputs, dtype=dtype, **attributes), strict=False):
        assert_close(actual, expected, 2e-6 if dtype == F32 else ROUNDING[dtype] / 2)


@pytest.mark.parametrize("name", GOLDEN)
def test_the_formula_gives_the_golden_outputs(name):
    model, _, steps = load_golden("verify", name)
    (node,) = model.graph.node
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    for feeds, outputs, _ in steps:
        assert_formula(outputs.values(), [(constants | feeds)[each] for each in node.input], **attributes)


def test_the_formula_is_the_gated_residual_of_transformers():
    import torch

    qwen = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
    inputs = draw((2, 3), 4, 24, 10, F32, previous=False)
    streams, scale, down, up, inject = map(torch.tensor, inputs)
    sizes = {"hc_count": 4, "hidden_size": 24, "hc_lowrank": 10, "rms_norm_eps": 1e-5}
    module = qwen.Qwen4ExpTextGatedResidual(type("Config", (), sizes))
    weights = {"input_mix_weight_down": down.T, "input_mix_weight_up": up.T, "block_inject_weight": inject.T}
    module.load_state_dict(
        {f"{name}.weight": value for name, value in (weights | {"hc_norm": scale - 1}).items()}
    )
    with torch.no_grad():
        mixed, same, gates = module(streams)
    for actual, expected in zip(low_rank_mix(*inputs, **QWEN), (mixed, gates, same), strict=True):
        assert_close(actual, expected.numpy(), 1e-6)


@gpu
@pytest.mark.parametrize("name", GOLDEN)
def test_golden(name):
    check_golden("verify", name, 2e-3)


@gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("leading", "branches", "width", "rank"),
    [
        ((1,), 4, 2560, 320),
        ((2, 4), 4, 640, 64),
        ((13,), 3, 133, 7),
        ((16,), 8, 8, 800),
        ((17,), 2, 9000, 24),
        ((3, 50), 4, 256, 40),
        ((), 1, 13000, 1),
    ],
)
def test_low_rank_mix(dtype, leading, branches, width, rank):
    for previous, attributes in ((True, QWEN | {"epsilon": 0.5}), (False, {})):
        inputs, attributes = (
            draw(leading, branches, width, rank, dtype, previous),
            attributes | {"num_branches": branches},
        )
        model, feeds = low_rank_model(inputs, 2 + previous, **attributes)
        assert_formula(run(open_session(model, "gpu"), feeds), inputs, **attributes)


@gpu
@pytest.mark.parametrize("rows", [3, 20])
def test_tensors_need_no_alignment(rows):
    inputs = draw((rows,), 4, 104, 16, F16)
    model, feeds = low_rank_model(inputs, **QWEN)
    session, buffers = open_session(model, "gpu"), {name: driver.Guarded(x) for name, x in feeds.items()}
    outputs = {f"out{i}": driver.Guarded(np.zeros_like(inputs[like])) for i, like in enumerate((5, 6, 0))}
    session.run_with_iobinding(driver.bind(session, buffers, outputs))
    assert_formula([buffer.read() for buffer in outputs.values()], inputs, **QWEN)


@gpu
def test_a_replayed_graph_updates_streams_and_gates_in_place():
    inputs = draw((2,), 4, 320, 32, BF16)
    model, feeds = low_rank_model(inputs, **QWEN)
    session = open_session(model, "gpu", provider_options={"enable_cuda_graph": "1"})
    buffers = {name: driver.Buffer(value) for name, value in feeds.items()}
    outputs = {f"out{i}": buffers[f"in{like}"] for i, like in enumerate((5, 6, 0))}
    binding = driver.bind(session, buffers, outputs)
    for _ in range(4):
        inputs = [buffer.read() for buffer in buffers.values()]
        session.run_with_iobinding(binding)
        assert_formula([buffer.read() for buffer in outputs.values()], inputs, **QWEN)


@gpu
@pytest.mark.parametrize(
    ("index", "name"),
    [
        (0, "streams"),
        (1, "norm_scale"),
        (3, "up_weight"),
        (4, "inject"),
        (5, "block_output"),
        (6, "post_gate"),
    ],
)
def test_a_short_input_is_refused(index, name):
    inputs = draw((2,), 4, 16, 8, F16)
    inputs[index] = inputs[index][..., :-1]
    model, feeds = low_rank_model(inputs, **QWEN)
    with pytest.raises(Exception, match=name):
        run(open_session(model, "gpu"), feeds)


@gpu
@pytest.mark.parametrize("kind", ["Pre", "Post"])
def test_gates_of_another_shape_are_refused(kind):
    model, feeds, _ = mix_case(kind, (3,), 4, 8, False, (4,))
    gates = list(feeds)[-1]
    with pytest.raises(Exception, match=f"{kind.lower()}_mix must be"):
        run(open_session(model, "gpu"), feeds | {gates: feeds[gates][:2]})


@gpu
def test_no_rows():
    model, feeds = low_rank_model(draw((0,), 4, 16, 8, F16), **QWEN)
    assert [each.shape for each in run(open_session(model, "gpu"), feeds)] == [(0, 16), (0, 4), (0, 64)]
