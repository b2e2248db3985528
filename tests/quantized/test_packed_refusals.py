"""Nodes and inputs that break the contracts of the packed operators."""

import numpy as np
import pytest

from support.harness import BF16, DEVICES, F16, F32
from support.packed_cases import BlockMoE, Gather, MatMul, MoE
from support.planar_cases import QMOE_FORMATS, FloatMoE, NBits, QMoE


def attributes(**changes):
    """A value of None removes the attribute."""

    def change(case):
        case.attributes = {k: v for k, v in (case.attributes | changes).items() if v is not None}

    return change


def constant(name, convert):
    return lambda case: case.constants.update({name: convert(case.constants[name])})


def declare(**values):
    return lambda case: case.declared.update(values)


def wire(index, value):
    """Gives an input a constant, or with None leaves it out."""

    def change(case):
        case.inputs[index : index + 1] = ["" if value is None else "extra"]
        case.constants["extra"] = value

    return change


def biased():
    return BlockMoE(bias_type=F32)


def fused():
    return BlockMoE(swiglu_fusion=1)


def mixed():
    return MoE(mixing=True)


def crowded():
    return MoE(experts=1025, width=32, inner=32)


def qmoe(name):
    return lambda: QMoE(**QMOE_FORMATS[name])


REFUSALS = [
    (Gather, attributes(packed_type=99), "packed_type is 99"),
    (Gather, attributes(K=None), "K is missing"),
    (Gather, attributes(K=0), "K must be .* not 0"),
    (Gather, attributes(K=2**40), "K must be .* not 1099511627776"),
    (Gather, attributes(K=320), r"data must have shape \[\?, 180\], not \[37, 198\]"),
    (lambda: Gather(dtype=np.int64), attributes(), "output_dtype .* not int64"),
    (Gather, constant("table", lambda t: t[:0]), "rows of data .* not 0"),
    (Gather, constant("table", lambda t: t.view(np.int8)), "data must be uint8, not int8"),
    (Gather, declare(indices=(F32, None)), "indices .* not float32"),
    (MatMul, attributes(packed_type=-1), "packed_type is -1"),
    (MatMul, attributes(packed_type=12), "multiple of 256, the block size of q4_k, not 352"),
    (MatMul, attributes(N=78), r"B must have shape \[78, 198\], not \[77, 198\]"),
    (MatMul, attributes(N=0), "N must be .* not 0"),
    (MatMul, attributes(activation_type="tanh"), "activation_type .* not 'tanh'"),
    (MatMul, attributes(bits=4), "no attribute 'bits'"),
    (MatMul, wire(2, np.array(2, F32)), "global_scale belongs to NVFP4"),
    (MatMul, declare(x=(F16, ["rows", 320])), r"A must have shape \[..., 352\], not \[\?, 320\]"),
    (MoE, attributes(k=0), "k must be from 1 to 5 .* not 0"),
    (MoE, attributes(k=6), "k must be from 1 to 5 .* not 6"),
    (crowded, attributes(), "at most 1024 experts, not 1025"),
    (lambda: MoE(experts=40, width=32, inner=32), attributes(k=33), "k must be from 1 to 32 .* not 33"),
    (MoE, attributes(down_type=1000), "down_type is 1000"),
    (MoE, attributes(up_type=None), "up_type is missing"),
    (
        MoE,
        attributes(up_type=8),
        r"up_experts_weights in q8_0 must have shape \[5, 96, 374\], not \[5, 96, 198\]",
    ),
    (MoE, attributes(activation_type="gelu"), "activation_type .* not 'gelu'"),
    (MoE, attributes(activation_type="relu2"), "relu2 takes no up_experts_weights"),
    (MoE, attributes(normalize_routing_weights=2), "normalize_routing_weights .* not 2"),
    (MoE, attributes(routing_epsilon=0.5), "routing_epsilon of 0.5 needs router_weights"),
    (MoE, attributes(routed_scaling_factor=2.0), "routed_scaling_factor of 2 needs router_weights"),
    (mixed, attributes(routing_epsilon=-1.0), "routing_epsilon .* -1"),
    (mixed, attributes(routed_scaling_factor=np.nan), "routed_scaling_factor must be finite"),
    (mixed, declare(mixing=(F32, None)), "router_weights must be float16 .* not float32"),
    (MoE, wire(3, None), "swiglu needs up_experts_weights"),
    (MoE, constant("gate", lambda t: t[:0]), "gate_experts_weights is empty"),
    (MoE, constant("gate", lambda t: t[0]), "gate_experts_weights must have 3 dimensions"),
    (MoE, constant("down", lambda t: t[:4]), r"down_experts_weights .* not \[4, 352, 54\]"),
    (MoE, declare(scores=(BF16, None)), "router_probs .* not bfloat16"),
    (MoE, declare(scores=(F16, ["rows", 6])), r"router_probs must have shape \[..., 5\]"),
    (BlockMoE, attributes(fc1_format="block_fp8"), "'block_fp8', which keeps its scales in a second tensor"),
    (BlockMoE, attributes(fc3_format="fp4_planar"), "'fp4_planar', which keeps its scales in a second"),
    (BlockMoE, attributes(fc2_format="q9"), "fc2_format is 'q9'"),
    (BlockMoE, attributes(fc3_format=None), "fc3_format is missing"),
    (
        BlockMoE,
        attributes(fc2_format="q8_0"),
        r"fc2_experts_weights in q8_0 must have shape \[5, 352, 3, 34\]",
    ),
    (BlockMoE, attributes(block_layout_version=2), "block_layout_version must be 1, not 2"),
    (BlockMoE, attributes(use_sparse_mixer=0), "no attribute 'use_sparse_mixer'"),
    (BlockMoE, attributes(swiglu_fusion=3), "swiglu_fusion .* not 3"),
    (BlockMoE, attributes(swiglu_fusion=1), "takes no fc3_experts_weights"),
    (BlockMoE, attributes(swiglu_limit=0.0), "swiglu_limit must be positive, not 0"),
    (BlockMoE, attributes(swiglu_limit=np.inf), "swiglu_limit must be finite"),
    (BlockMoE, attributes(activation_alpha=np.nan), "activation_alpha must be finite"),
    (BlockMoE, attributes(activation_beta=-np.inf), "activation_beta must be finite"),
    (BlockMoE, attributes(activation_type="relu2"), "activation_type .* not 'relu2'"),
    (BlockMoE, attributes(activation_type="gelu"), "fc3_experts_weights needs .* not gelu"),
    (BlockMoE, wire(6, None), "needs fc3_experts_weights"),
    (fused, attributes(fc3_format="q4_0"), "fc3_format is set, but there is no fc3"),
    (fused, attributes(activation_type="silu"), "swiglu_fusion=1 needs .* not silu"),
    (fused, wire(7, np.zeros((5, 96), F32)), "fc3_experts_bias is given, but there is no fc3"),
    (fused, constant("fc1", lambda t: t[:, 1:]), "even number of rows, not 191"),
    (biased, constant("fc2_bias", lambda t: t[:, 1:]), r"fc2_experts_bias must have shape \[5, 352\]"),
    (biased, constant("fc1_bias", lambda t: t.astype(np.int32)), "fc1_experts_bias .* not int32"),
    (
        lambda: MatMul("NVFP4"),
        wire(2, np.ones(2, F32)),
        r"global_scale must be one number, but its shape is \[2\]",
    ),
    (MatMul, attributes(packed_type=-4), "packed_type is -4"),
    (NBits, attributes(bits=3), "bits must be 2, 4 or 8, not 3"),
    (NBits, attributes(block_size=48), "block_size must be a power of two .* not 48"),
    (NBits, attributes(weight_prepacked=1), "multiple of 64, the block size of prepacked int4, not 352"),
    (
        NBits,
        constant("codes", lambda t: t[:, :0]),
        r"B must have 13376 elements, but its shape is \[76, 0, 16\]",
    ),
    (NBits, constant("scales", lambda t: t[1:]), "scales must have 836 elements"),
    (NBits, wire(3, np.zeros((76, 5), np.uint8)), "zero_points must have 456 elements"),
    (FloatMoE, attributes(activation_type="tanh", swiglu_fusion=0), "activation_type .* not 'tanh'"),
    (
        FloatMoE,
        attributes(activation_type="relu"),
        "swiglu_fusion=1 needs the activation_type swiglu or geglu",
    ),
    (FloatMoE, attributes(activation_type="geglu", swiglu_limit_after_activation=1), "not 1 with geglu"),
    (FloatMoE, attributes(swiglu_limit=-1.0), "swiglu_limit must not be negative, but it is -1"),
    (FloatMoE, constant("fc2", lambda t: t[..., :32]), r"fc2_experts_weights must have shape \[5, 320, 64\]"),
    (QMoE, attributes(quant_type="nf4"), "quant_type .* not 'nf4'"),
    (QMoE, attributes(fc2_expert_weight_bits=5), "fc2_expert_weight_bits must be 2, 3, 4 or 8, not 5"),
    (QMoE, attributes(expert_weight_bits=8), r"fc1_experts_weights in int8 must have shape \[5, 128, 320\]"),
    (QMoE, attributes(weights_prepacked=2), "weights_prepacked .* not 2"),
    (QMoE, attributes(block_size=64), r"fc1_scales must have shape \[5, 128, 5\], not \[5, 128, 10\]"),
    (QMoE, constant("fc1", lambda t: t[:0]), "fc1_experts_weights is empty"),
    (QMoE, wire(6, None), "int needs fc2_scales"),
    (QMoE, wire(11, np.zeros((5, 128, 10), np.uint8)), r"fc1_zero_points must have shape \[5, 128, 5\]"),
    (QMoE, wire(15, np.ones(5, F32)), "int takes no fc1_global_scale"),
    (qmoe("int3"), attributes(weights_prepacked=1), "(INT3|is 3).*prepacked"),
    (qmoe("mxfp4"), attributes(block_size=64), "block_size must be 32 with the quant_type fp4, not 64"),
    (qmoe("nvfp4"), wire(16, None), "nvfp4 needs fc2_global_scale"),
    (qmoe("fp8-block"), attributes(expert_weight_bits=4), "cannot be 4 with the quant_type fp8"),
]


@pytest.mark.parametrize(("create", "change", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
@pytest.mark.parametrize("device", DEVICES)
def test_session_creation_names_the_node_and_the_cause(device, create, change, message):
    change(case := create())
    with pytest.raises(Exception, match=f"the_node.*{message}"):
        case.open(device)


@pytest.mark.parametrize(
    ("create", "name", "shape", "message"),
    [
        (MatMul, "x", (2, 320), r"A must have shape \[..., 352\], not \[2, 320\]"),
        (MatMul, "x", (), r"A must have shape \[..., 352\], not \[\]"),
        (MoE, "x", (2, 320), r"input must have shape \[..., 352\], not \[2, 320\]"),
        (MoE, "scores", (2, 4), r"router_probs must have shape \[..., 5\], not \[2, 4\]"),
        (BlockMoE, "scores", (1, 5), r"router_logits must have a row for each of the input's 2"),
        (mixed, "mixing", (3, 5), r"router_weights must have a row for each of the input's 2"),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_wrong_shape_fails_the_run_and_spares_the_session(device, create, name, shape, message):
    case = create().open(device)
    with pytest.raises(Exception, match=f"the_node.*{message}"):
        case.run(case.feeds(2) | {name: np.zeros(shape, F16)})
    case.check(case.feeds(2))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (
            lambda: MoE(mixing=True, normalize_routing_weights=0, routing_epsilon=0.5),
            "routing_epsilon has no effect",
        ),
        (
            lambda: BlockMoE(("Q4_0", None, "Q4_0"), activation_type="silu", activation_alpha=3.0),
            "have no effect",
        ),
    ],
)
def test_attribute_without_effect_is_logged(create, message, capfd):
    case = create().open("cpu")
    assert message in capfd.readouterr().err
    case.check(case.feeds(2))
