"""Claiming, declining and refusing nodes, and the schemas that the provider brings."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import onnxruntime_ep_spillway as spillway
from support.harness import DEVICES, F32, make_model, open_session, run
from support.runtime_models import chain, into_pairs, packed_product

WEIGHTS = np.arange(4 * 32, dtype=F32).reshape(4, 32)
X = np.eye(3, 32, dtype=F32)


def narrow_experts():
    """Experts of a width that only the runtime's own provider takes."""
    node = helper.make_node("MoE", ["x", "r", "a", "", "b"], ["y"], "layer0", domain="com.microsoft", k=2)
    weights = {name: np.ones((2, 24, 24), F32) for name in "ab"}
    return make_model([node], {"x": (F32, [1, 24]), "r": (F32, [1, 2])}, {"y": (F32, [1, 24])}, weights)


@pytest.mark.parametrize("device", DEVICES)
def test_unlisted_operator_is_declined_quietly(device, capfd):
    for severity, logged in ((2, False), (1, True)):
        options = ort.SessionOptions()
        options.log_severity_level = severity
        spillway.OffloadOptions().apply(options, device)
        session = ort.InferenceSession(chain("Hardmax").SerializeToString(), options)
        assert ("declined Hardmax 'y': this device has no kernel" in capfd.readouterr().err) == logged
        assert_array_equal(run(session, {"x": np.array([1, 3, 2], F32)})[0], [0, 1, 0])


@pytest.mark.parametrize("device", DEVICES)
def test_unsupported_node_is_declined_with_a_warning(device, capfd):
    with pytest.raises(Exception, match="MatMulPacked"):  # no other provider runs it either
        open_session(packed_product(np.ones((4, 24), F32)), device, fallback=True)
    (line,) = (line for line in capfd.readouterr().err.splitlines() if "declined" in line)
    assert "[W:" in line
    assert "declined MatMulPacked 'product': K must be a multiple of 32, not 24" in line


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("attributes", "cause"),
    [({"N": 5}, r"B must have shape \[5, 128\]"), ({"N": "4"}, "attribute N must be an integer")],
)
def test_invalid_node_fails_the_session(device, attributes, cause):
    with pytest.raises(Exception, match=f"MatMulPacked 'product': {cause}"):
        open_session(packed_product(WEIGHTS, **attributes), device, fallback=True)


def test_required_offload_refuses_the_cpu_device():
    with pytest.raises(Exception, match="mode is required, but the CPU device"):
        open_session(packed_product(WEIGHTS), "cpu", {"session.moe.offload.mode": "required"})


@pytest.mark.parametrize("device", DEVICES)
def test_auto_offload_leaves_declined_experts_to_the_runtime(device, capfd):
    open_session(narrow_experts(), device, {"session.moe.offload.mode": "auto"}, fallback=True, severity=1)
    assert "declined MoE 'layer0': the number of columns" in capfd.readouterr().err


@pytest.mark.gpu
def test_required_offload_refuses_experts_that_are_not_claimed():
    with pytest.raises(Exception, match="mode is required, but MoE 'layer0' cannot be offloaded"):
        open_session(narrow_experts(), "gpu", {"session.moe.offload.mode": "required"}, fallback=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fallback", [False, True])
def test_shape_arithmetic_runs_with_or_without_the_cpu_provider(fallback):
    (y,) = run(open_session(into_pairs(), "gpu", fallback=fallback), {"x": X.ravel()})
    assert_array_equal(y, 2 * X.reshape(-1, 2))


@pytest.mark.parametrize("rows", [3, "tokens"])
def test_schema_infers_the_shape(rows):
    (output,) = open_session(packed_product(WEIGHTS, rows), "cpu").get_outputs()
    assert (output.type, output.shape) == ("tensor(float)", [rows, 4])


def test_unknown_rank_stays_unknown():
    model = packed_product(WEIGHTS)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    model.graph.node.append(helper.make_node("Shape", ["y"], ["shape"]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("shape", onnx.TensorProto.INT64, None))
    options = ort.SessionOptions()  # its optimizer would fold the shape of a scalar
    spillway.OffloadOptions().apply(options, "cpu")
    assert_array_equal(run(ort.InferenceSession(model.SerializeToString(), options), {"x": X})[0], [3, 4])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("as_bytes", [False, True])
def test_external_weights(device, as_bytes, tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(packed_product(WEIGHTS), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    config = {"session.model_external_initializers_file_folder_path": folder} if as_bytes else {}
    session = open_session(onnx.load(path, load_external_data=False) if as_bytes else path, device, config)
    assert_array_equal(run(session, {"x": X})[0], X @ WEIGHTS.T)
