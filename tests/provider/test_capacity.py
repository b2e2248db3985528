"""Leaving to the CPU what does not fit the GPU. Plans need no GPU."""

import re

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

from provider.test_loading import in_new_process
from support.harness import F16, F32, assert_close, make_model, open_session, run
from support.runtime_models import plan, since
from support.single_node import normal, wide

MIB = 1 << 20
LIMIT, SETTINGS = "ep.spillway.partition_bytes", "session.resource_cuda_partitioning_settings"
SHAPES = "session.max_shape_override"
WIDTH, LAYERS = 1024, 4
FIXED = 32  # MiB of workspace
TWO_LAYERS = (FIXED + 10) * MIB


def layers(shared=False):
    """Products with 4 MiB of weights each. Returns the model and the weights."""
    weights = [normal((WIDTH, WIDTH), F32, 0 if shared else i) / F32.type(32) for i in range(LAYERS)]
    names = ["w0" if shared else f"w{i}" for i in range(LAYERS)]
    nodes = [helper.make_node("MatMul", [f"t{i}", name], [f"t{i + 1}"]) for i, name in enumerate(names)]
    kind = (F32, ["rows", WIDTH])
    return make_model(
        nodes, {"t0": kind}, {f"t{LAYERS}": kind}, dict(zip(names, weights, strict=True))
    ), weights


def devices(report):
    return "".join(row[0] for row in report.splitlines() if re.match(r"[GC]PU  ", row))


def memory(report):
    return [float(size) for size in re.search(r"GPU memory: (\S+) MiB .*, (\S+) MiB", report).groups()]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "GGGG"),
        ({LIMIT: TWO_LAYERS}, "GGCC"),
        ({LIMIT: 0}, "CCCC"),
        # 1.24.4 itself refuses this setting without the name of a file.
        pytest.param({SETTINGS: f"{TWO_LAYERS >> 10},"}, "GGCC", marks=since(30)),
        pytest.param(
            {SETTINGS: f"{TWO_LAYERS >> 10},", LIMIT: TWO_LAYERS - 4 * MIB}, "GCCC", marks=since(30)
        ),
        ({LIMIT: TWO_LAYERS, SHAPES: f"t0:[256,{WIDTH}]"}, "GCCC"),
    ],
)
def test_the_gpu_gets_the_nodes_that_fit(config, expected):
    assert devices(plan(layers()[0], config)) == expected


def test_what_is_counted():
    """The input; at the peak, a product's two activations and a copy of one."""
    report = plan(layers()[0], {SHAPES: f" t0 : [512, {WIDTH}];"})
    assert memory(report) == [4 * LAYERS + 2, FIXED + 3 * 2]
    assert "count as 1" not in report
    assert memory(report := plan(layers(shared=True)[0])) == [4, FIXED]
    assert "the open dimensions of t0 count as 1" in report


def test_attention_counts_its_cache_and_a_staged_copy():
    inputs = ["q", "k", "v", "past_k", "past_v", "last", "total"]
    node = helper.make_node(
        "GroupQueryAttention",
        inputs,
        ["y", "new_k", "new_v"],
        domain="com.microsoft",
        num_heads=2,
        kv_num_heads=2,
    )
    token, cache = (F16, [1, 1, 256]), (F16, [1, 2, "length", 128])
    kinds = [token, token, token, cache, cache, (np.int32, [1]), (np.int32, [])]
    model = make_model(
        [node], dict(zip(inputs, kinds, strict=True)), {"y": token, "new_k": cache, "new_v": cache}
    )
    assert memory(plan(model, {SHAPES: "past_k:[1,2,8192,128]"})) == [8, FIXED + 2 * 8]


def test_an_embedding_that_is_too_large_does_not_end_the_gpus_stretch():
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Relu", ["rows"], ["y"]),
    ]
    model = make_model(
        nodes, {"ids": (np.int64, [3])}, {"y": (F32, None)}, {"table": np.zeros((MIB, 1), F32)}
    )
    report = plan(model, {LIMIT: (FIXED + 1) * MIB})
    assert devices(report) == "CG"
    assert "Gather 'rows': with it the GPU would need 36.0 MiB, and the limit is 33.0 MiB" in report


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({LIMIT: "1GB"}, "partition_bytes is '1GB'"),
        ({SETTINGS: "1024"}, "partitioning_settings"),
        ({SHAPES: "t0:3"}, "max_shape_override"),
        ({LIMIT: TWO_LAYERS, SHAPES: "t0:[3]"}, r"gives t0 the shape \[3\], but it is \[\?, 1024\]"),
        ({LIMIT: TWO_LAYERS, SHAPES: "tt:[3]"}, "names tt, which is not an input"),
    ],
)
def test_bad_settings_are_named(config, cause):
    with pytest.raises(Exception, match=cause):
        plan(layers(shared=True)[0], config)


def check_product(session, weights):
    x = normal((3, WIDTH), F32)
    assert_close(run(session, {"t0": x})[0], np.linalg.multi_dot([wide(x), *weights]), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [{LIMIT: TWO_LAYERS}, {SETTINGS: f"{TWO_LAYERS >> 10},"}, {LIMIT: "auto"}],
    ids=["own", "runtimes", "auto"],
)
def test_a_split_model_gives_the_same_result_within_the_limit(config, capfd):
    model, weights = layers()
    options = {"gpu_mem_limit": str(TWO_LAYERS), "use_tf32": "0"}
    check_product(open_session(model, "gpu", config, options, fallback=True), weights)
    assert re.findall(r"declined MatMul '(\w+)'", capfd.readouterr().err) == ["t3"]


def under_the_cuda_name(key, value):
    model, weights = layers()
    options = ort.SessionOptions()
    options.add_session_config_entry(key, value)
    providers = [("CUDAExecutionProvider", {"use_tf32": 0, "device_id": 0, "gpu_mem_limit": TWO_LAYERS})]
    check_product(
        ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0), weights
    )


@pytest.mark.gpu
@since(26)
def test_the_limits_under_the_cuda_name(capfd):
    in_new_process(
        "import onnxruntime_ep_spillway as s, provider.test_capacity as t; s.register_as_cuda();"
        f"t.under_the_cuda_name(t.LIMIT, '{TWO_LAYERS}'); t.under_the_cuda_name(t.SETTINGS, ',')"
    )
    log = capfd.readouterr().err
    assert re.findall(r"declined MatMul '(\w+)'", log) == ["t3", "t3"]
    assert "no effect" not in log


def test_a_value_that_one_node_reads_in_two_places_stays_on_the_cpu():
    node = helper.make_node("Expand", ["shape", "shape"], ["y"])
    report = plan(make_model([node], {"shape": (np.int64, [1])}, {"y": (np.int64, None)}))
    assert devices(report) == "C"
    assert "both on the host and on the GPU" in report
