"""With default options, a model gives with Spillway what it gives with plain ONNX Runtime."""

import bisect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import onnxruntime_ep_spillway as spillway
from support import common_models
from support.harness import DEVICES, F32, MINOR_VERSION, assert_close, relative_error, to_array, to_value
from support.node_cases import all_node_cases
from support.runtime_models import packed_product, plan
from support.tiny_models import tiny

LEVELS = ort.GraphOptimizationLevel.__members__
PLACES = [*DEVICES, pytest.param("split", marks=pytest.mark.gpu)]

# Relative errors. The GPU multiplies float32 as TF32 by default, with 11 bits. In a quantized model such an
# error moves some values to the next of their 256 levels.
EXACT, TF32, HALF, QUANTIZED = 1e-5, 5e-3, 1e-2, 5e-2


def plain(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def memory_for_a_part(model):
    """The least limit under which the GPU takes a quarter of the nodes that it could."""

    def nodes_on_the_gpu(limit):
        return int(re.search(r"Nodes: (\d+)", plan(model, {"ep.spillway.partition_bytes": limit}))[1])

    limits = range(2**25, 2**28, 2**13)
    return limits[bisect.bisect(limits, nodes_on_the_gpu(2**40) // 4, key=nodes_on_the_gpu)]


def with_spillway(model, place, profile=None):
    """The README's three lines."""
    extra = {"ep.spillway.partition_bytes": str(memory_for_a_part(model))} if place == "split" else {}
    options = ort.SessionOptions()
    spillway.OffloadOptions(extra=extra).apply(options, "cpu" if place == "cpu" else "gpu")
    options.log_severity_level = 4
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return ort.InferenceSession(model, options, enable_fallback=0)


def compare_whole_model(path, place, feeds, bound, folder):
    ours, theirs = with_spillway(str(path), place, folder / "profile"), plain(str(path))
    for each in feeds:
        for actual, expected in zip(ours.run(None, each), theirs.run(None, each), strict=True):
            assert_close(actual, expected, EXACT if place == "cpu" else bound)
    events = json.loads(Path(ours.end_profiling()).read_text())
    providers = {event["args"].get("provider") for event in events if event["cat"] == "Node"}
    assert place == "cpu" or spillway.get_ep_name() in providers


def dense_layer():
    """The runtime fuses it into an operator of com.microsoft, which the model does not import."""
    nodes = [helper.make_node("Gemm", ["x", "w"], ["product"]), helper.make_node("Relu", ["product"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 2]) for name in "xy")
    weights = numpy_helper.from_array(np.array([[1, -2], [3, -4]], F32), "w")
    graph = helper.make_graph(nodes, "layer", [x], [y], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


@pytest.mark.filterwarnings("ignore:Specified .providers")
@pytest.mark.parametrize("providers", [None, ["CPUExecutionProvider"]], ids=["ours", "replaced"])
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("device", DEVICES)
def test_the_runtimes_own_fusions_work(device, level, providers):
    extra = {"ep.spillway.partition_bytes": "1"} if device == "gpu" else {}  # leaves the nodes to the CPU
    spillway.OffloadOptions(extra=extra).apply(options := ort.SessionOptions(), device)
    options.graph_optimization_level = LEVELS[level]
    session = ort.InferenceSession(dense_layer().SerializeToString(), options, providers)
    assert session.run(None, {"x": np.ones((1, 2), F32)})[0].tolist() == [[4, 0]]


@pytest.mark.parametrize("device", DEVICES)
def test_packed_nodes_load_whatever_schemas_the_core_has(device, rng):
    """No core's MatMulPacked takes float32. Sessions made later, with other options, are not affected."""
    weights, x = rng.standard_normal((8, 64), F32), rng.standard_normal((1, 64), F32)
    session = with_spillway(packed_product(weights).SerializeToString(), device)
    assert_close(session.run(None, {"x": x})[0], x @ weights.T, EXACT)
    assert with_spillway(dense_layer().SerializeToString(), device).run(None, {"x": x[:, :2]})


def test_a_program_can_ask_for_the_packed_schemas(rng):
    """As one in C++ must."""
    spillway.OffloadOptions().apply(options := ort.SessionOptions(), "cpu")
    options.register_custom_ops_library(spillway.get_library_path())
    model = packed_product(rng.standard_normal((8, 64), F32)).SerializeToString()
    assert ort.capi._pybind_state.InferenceSession(options, model, False, False).outputs_meta[0].name == "y"


@pytest.mark.parametrize("device", DEVICES)
def test_a_node_past_our_limits_is_left_to_the_runtime(device, rng):
    experts, width = 1025, 32
    shapes = {"fc1": (experts, 2 * width, width), "fc2": (experts, width, width)}
    weights = [numpy_helper.from_array(rng.standard_normal(shape, F32), n) for n, shape in shapes.items()]
    settings = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1}
    node = helper.make_node(
        "MoE", ["x", "scores", "fc1", "", "fc2"], ["y"], domain="com.microsoft", **settings
    )
    feeds = {"x": rng.standard_normal((3, width), F32), "scores": rng.standard_normal((3, experts), F32)}
    *inputs, output = (helper.make_tensor_value_info(name, 1, [3, None]) for name in [*feeds, "y"])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "experts", inputs, [output], weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    assert_close(with_spillway(model, device).run(None, feeds)[0], plain(model).run(None, feeds)[0], EXACT)


FORMS = [
    *((name, "plain", TF32) for name in common_models.NAMES),
    *((name, "dynamic", QUANTIZED) for name in ("bert", "gpt2", "resnet", "lstm")),
    *((name, "static", QUANTIZED) for name in ("resnet", "unet", "perceptron")),
    *((name, "half", HALF) for name in ("bert", "resnet", "unet")),
    *((name, "fused", TF32) for name in ("bert", "vit")),
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("name", "form", "bound"), FORMS, ids=[f"{name}-{form}" for name, form, _ in FORMS])
def test_common_architectures(name, form, bound, place, tmp_path):
    feeds = [common_models.inputs_of(name, batch) for batch in (2, 3)]
    compare_whole_model(common_models.deployed(name, form, tmp_path), place, feeds, bound, tmp_path)


def sensitivity(path, feeds, rng):
    """How far the runtime's own result moves if the norms' weights are off by one rounding to TF32."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.name.endswith("LayerNorm.weight"):
            weights = numpy_helper.to_array(tensor)
            tensor.raw_data = (
                (weights * rng.uniform(1 - 2**-11, 1 + 2**-11, weights.shape)).astype(F32).tobytes()
            )
    return relative_error(
        plain(model.SerializeToString()).run(None, feeds)[0], plain(path).run(None, feeds)[0]
    )


@pytest.mark.real_model
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_published_minilm(file, place, tmp_path, rng):
    """The quantized model is chaotic: the last bits of one layer become whole levels of the next."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
    ids = np.array([[101, 2339, 2003, 1996, 3712, 2630, 1029, 102], [101, 1996, 5477, 2003, 2440, 102, 0, 0]])
    feeds = {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": np.zeros_like(ids)}
    bound = TF32 if file == "model" else 1.5 * sensitivity(path, feeds, rng)
    compare_whole_model(path, place, [feeds], bound, tmp_path)


def results_of(session, feeds):
    if any(value.type == "tensor(bfloat16)" for value in [*session.get_inputs(), *session.get_outputs()]):
        values = {name: to_value(array) for name, array in feeds.items()}
        return [to_array(value) for value in session.run_with_ort_values(None, values)]
    return session.run(None, feeds)


def assert_same(actual, expected, device):
    if isinstance(expected, list):
        for each, wanted in zip(actual, expected, strict=True):
            assert_same(each, wanted, device)
    elif device == "gpu" and isinstance(expected, np.ndarray) and "float" in expected.dtype.name:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.float64(actual[~finite]), np.float64(expected[~finite]))
        bound = {"bfloat16": 8 * HALF, "float16": HALF}.get(expected.dtype.name, TF32)  # 8 bits, and 11
        tiny = np.abs(np.float64(actual[finite]) - np.float64(expected[finite])).max(initial=0) < 1e-6
        assert tiny or relative_error(actual[finite], expected[finite]) <= bound
    else:
        np.testing.assert_equal(actual, expected)


def with_constants(model, feeds):
    """All inputs but the first become initializers, as in a real model. That sets the optimizers to work."""
    model = onnx.load_from_string(model)
    for value in list(model.graph.input[1:]):
        if isinstance(feeds[value.name], np.ndarray):
            model.graph.initializer.append(numpy_helper.from_array(feeds[value.name], value.name))
            model.graph.input.remove(value)
    return model.SerializeToString(), {value.name: feeds[value.name] for value in model.graph.input}


@pytest.mark.parametrize("constants", [False, True], ids=["inputs", "constants"])
@pytest.mark.parametrize("device", DEVICES)
def test_onnx_node_cases(device, constants):
    compared, failures = 0, []
    for case in all_node_cases():
        if re.search("bernoulli|random|training_dropout", case.name):
            continue
        names = [value.name for value in onnx.load_from_string(case.model).graph.input]
        model, feeds = case.model, dict(zip(names, case.data[0][0], strict=True))
        if constants:
            model, feeds = with_constants(model, feeds)
        try:
            expected = results_of(plain(model), feeds)
        except Exception:
            continue  # the runtime cannot run it either
        if MINOR_VERSION < 32 and case.operator == "Attention" and device == "gpu":
            expected = case.data[0][1]  # their CPU kernel has faults that were mended since
        try:
            assert_same(results_of(with_spillway(model, device), feeds), expected, device)
            compared += 1
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert compared > 300


UNREGISTERING = """
import gc, sys, onnxruntime, onnxruntime_ep_spillway as spillway
model = spillway.Model(sys.argv[1], device=sys.argv[2])
before = model.logits([1, 2, 3])
onnxruntime.unregister_execution_provider_library(spillway.get_ep_name())
try:
    model.logits([3, 2, 1])
except spillway.SpillwayError:
    pass
del model
gc.collect()
assert (spillway.Model(sys.argv[1], device=sys.argv[2]).logits([1, 2, 3]) == before).all()
"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_may_outlive_the_registration(device):
    command = [sys.executable, "-c", UNREGISTERING, tiny("mixtral").gguf, device]
    poisoning = os.environ | {"MALLOC_PERTURB_": "165"}  # freed memory is overwritten at once
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=poisoning)
    assert done.returncode == 0, done.stderr
