"""Every weight format under every operator that can carry it, on both devices, resident and offloaded."""

import functools
import tarfile
import uuid
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxruntime_ep_spillway import _binding
from support import driver, packed
from support.expert_stack import OFFLOAD
from support.harness import BF16, DEVICES, F16, F32, assert_close, open_session, run
from support.packed_cases import FLOAT_ACTIVATIONS, OPERATORS, BlockMoE, Gather, MatMul, MoE
from support.planar_cases import NBITS_FORMATS, QMOE_FORMATS, FloatMoE, NBits, QMoE

# Each takes the activations' type.
CASES = {
    **{f"{o.operator}-{name}": functools.partial(o, name) for o in OPERATORS for name in packed.FORMATS},
    **{f"MatMulNBits-{name}": functools.partial(NBits, **given) for name, given in NBITS_FORMATS.items()},
    **{f"QMoE-{name}": functools.partial(QMoE, **given) for name, given in QMOE_FORMATS.items()},
    "MoE": FloatMoE,
}
ROWS = [1, 2, 3, 4, 7, 8, 9, 23, 131]  # around each change of kernel


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", DEVICES)
def test_matches_decoded_weights(device, name, dtype):
    if "int3" in name and dtype == F32:
        pytest.skip("the runtime's schema refuses it")
    case = CASES[name](dtype)
    for config in [{}] + [FLOAT_ACTIVATIONS] * (device == "cpu"):
        case.open(device, config)
        for rows in ROWS:
            case.check(case.feeds(rows))


def save_at_odd_offsets(case, folder):
    model = case.model()
    with (folder / "weights.bin").open("wb") as file:
        for tensor in model.graph.initializer:
            file.write(b"\xff" * (1 + file.tell() % 2))
            onnx.external_data_helper.set_external_data(
                tensor, "weights.bin", file.tell(), len(tensor.raw_data)
            )
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{o.operator}-{name}"
            for o in (Gather, MatMul, MoE, BlockMoE)
            for name in ["F32", "BF16", "Q8_0", "Q6_K", "MXFP4"]
        ),
        *("MatMulNBits-ragged", "QMoE-int4-prepacked", "QMoE-nvfp4", "MoE"),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_external_weights_at_odd_offsets(device, name, tmp_path):
    case = CASES[name](F16)
    case.open(device, model=save_at_odd_offsets(case, tmp_path))
    for rows in [1, 19]:
        case.check(case.feeds(rows))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("MoE", "QMoE"))])
def test_offloaded(name, tmp_path):
    case = CASES[name](F16)
    path = save_at_odd_offsets(case, tmp_path)
    for source, cpu_execution in [("auto", "enabled"), ("auto", "disabled"), ("staged", "disabled")]:
        config = {
            OFFLOAD + "mode": "required",
            "ep.spillway.device_expert_share": 0.3,
            OFFLOAD + "cpu_threads": 2,
        }
        config |= {OFFLOAD + "cpu_execution": cpu_execution, "ep.spillway.host_source": source}
        case.open(
            "gpu", config | FLOAT_ACTIVATIONS | {"ep.spillway.session_id": (key := uuid.uuid4().hex)}, path
        )
        for rows in [1, 1, 5, 70]:
            case.check(case.feeds(rows))
        assert _binding.statistics(key).misses > 0


@pytest.mark.parametrize("device", DEVICES)
def test_matches_recorded_outputs_of_the_cuda_provider(device):
    """The archive holds outputs of onnxruntime-gpu 1.32.0 on an H100, in ONNX's backend test layout."""
    with tarfile.open(Path(__file__).parents[1] / "data" / "packed-golden.tar.xz") as archive:
        files = {Path(each.name): archive.extractfile(each).read() for each in archive if each.isfile()}
    models = [path for path in files if path.name == "model.onnx"]
    assert len(models) == 33
    for model in models:
        session = open_session(onnx.load_from_string(files[model]), device)
        folders = {path.parent for path in files if path.parent.parent == model.parent}
        assert folders
        for folder in folders:
            tensors = (onnx.load_tensor_from_string(files[p]) for p in sorted(files) if p.parent == folder)
            *inputs, expected = map(numpy_helper.to_array, tensors)
            feeds = {each.name: value for each, value in zip(session.get_inputs(), inputs, strict=True)}
            assert_close(run(session, feeds)[0], expected, 0.03)


@pytest.mark.parametrize("format_name", ["MXFP4", "IQ1_M", "TQ1_0"])
@pytest.mark.parametrize("device", DEVICES)
def test_damaged_scale_is_an_error(device, format_name):
    case = BlockMoE(format_name, k=1)
    case.constants["fc1"][3, 7, 2] = 0xFF
    feeds = case.feeds(1) | {"scores": np.array([[0, 0, 0, 1, 0]], F16)}
    with pytest.raises(Exception, match="not finite in expert 3, row 7, block 2"):
        case.open(device).run(feeds)


@pytest.mark.parametrize("format_name", ["Q8_0", "MXFP4", "BF16"])
@pytest.mark.parametrize("device", DEVICES)
def test_weights_beyond_float16_give_finite_results(device, format_name):
    case = MatMul(format_name, n=300)
    case.weights[::7] *= 2**21
    stored = gguf.quantize(case.weights.astype(F32), gguf.GGMLQuantizationType[format_name]).view(np.uint8)
    case.constants["weights"], case.weights = stored, packed.decode(stored, format_name).astype(np.float64)
    assert np.abs(case.weights).max() > 65520
    case.open(device)
    for rows in [1, 5, 70, 131]:
        case.check({"x": case.normal(rows, case.k) / 1024})


@pytest.mark.parametrize("device", DEVICES)
def test_silu_of_a_sum_below_float16_is_zero(device):
    case = MatMul("F16", activation_type="silu")
    case.constants["weights"] = np.full((77, case.k), -100, F16).view(np.uint8)
    for rows in [1, 70]:
        assert not case.open(device).run({"x": np.full((rows, case.k), 100, F16)}).any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("Gather", "Block"))])
def test_unaligned_buffers_between_guards(name):
    case = CASES[name](F16).open("gpu")
    for rows in [1, 7, 131]:
        feeds = case.feeds(rows)
        expected = case.expected(feeds)
        inputs = {key: driver.Guarded(value) for key, value in feeds.items()}
        output = driver.Guarded(np.zeros(expected.shape, F16))
        case.session.run_with_iobinding(driver.bind(case.session, inputs, {"y": output}))
        assert_close(output.read(), expected, case.bound(rows))
