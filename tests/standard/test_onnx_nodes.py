"""Every standard operator in the GPU's registry against ONNX's own node cases, with ONNX's tolerances."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.harness import BF16, open_session, run
from support.node_cases import all_node_cases

TABLE = runpy.run_path(str(Path(__file__).parents[2] / "ci" / "operator_table.py"))
CLAIMED = {name for domain, name in TABLE["gpu_operators"]() if domain == "ai.onnx"}
NOT_IN_ONNX = {"MemcpyFromHost", "MemcpyToHost", "SimplifiedLayerNormalization"}
WITHOUT_CASES = {name for name in CLAIMED if name.startswith("Random")}  # see test_random.py
TYPES = {onnx.TensorProto.BOOL, onnx.TensorProto.BFLOAT16, *range(1, 8), *range(10, 14)}

# Cases that the GPU declines, besides those with a value that is not a tensor of one of TYPES.
DECLINED = [
    "test_training_dropout.*",
    "test_batchnorm_.*_training_mode",
    "test_scan_sum",  # of opset 8
    "test_attention_local_window_gqa_rank4_mask",  # its softmax is in FP64
]
# Cases on which ONNX Runtime departs from ONNX's reference. A drop-in follows the runtime: see test_drop_in.
AS_THE_RUNTIME = (
    "test_resize_downsample_scales_(linear|cubic)_align_corners"
    "|test_attention_4d_with_past_and_present_qk_matmul_bias_.d_mask_causal"  # the scores of hidden keys
)


def has_other_types(model):
    graph = onnx.load_from_string(model).graph
    return any(value.type.tensor_type.elem_type not in TYPES for value in [*graph.input, *graph.output])


def open_case(model):
    return open_session(onnx.load_from_string(model), "gpu", provider_options={"use_tf32": "0"}, severity=4)


def check_case(model, data, rtol, atol):
    session = open_case(model)
    for inputs, outputs in data:
        feeds = dict(zip((value.name for value in session.get_inputs()), inputs, strict=True))
        for actual, expected in zip(run(session, feeds), outputs, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype == BF16:
                np.testing.assert_allclose(
                    actual.astype(float), expected.astype(float), max(rtol, 2**-6), atol
                )
            elif expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol, atol)
            else:
                np.testing.assert_array_equal(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("operator", sorted(CLAIMED - NOT_IN_ONNX - WITHOUT_CASES))
def test_node_cases(operator):
    passed, failures = 0, []
    for name, its_operator, model, *case in all_node_cases():
        if its_operator != operator or has_other_types(model) or re.fullmatch(AS_THE_RUNTIME, name):
            continue
        try:
            if re.fullmatch("|".join(DECLINED), name):
                with pytest.raises(Exception, match="fallback"):
                    open_case(model)
            else:
                check_case(model, *case)
                passed += 1
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert passed > 0


def test_the_table_in_the_docs_is_current():
    page = TABLE["PAGE"].read_text()
    assert page == TABLE["with_current_table"](page), "run ci/operator_table.py"


def test_all_operators_of_the_cuda_provider_but_those_on_sequences_are_claimed():
    theirs = set((Path(__file__).parents[1] / "data" / "cuda-provider-operators.txt").read_text().split())
    assert len(theirs) == 146
    assert all(re.match("Sequence|ConcatFromSequence", name) for name in theirs - CLAIMED)
