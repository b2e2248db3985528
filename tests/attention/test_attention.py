"""The GPU's GroupQueryAttention against the formula, and the formula against ONNX Runtime's CPU kernel."""

from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest

from support.attention import CACHES, INPUTS, Problem
from support.driver import Buffer, bind, free_bytes
from support.golden import check_golden, golden_cases
from support.harness import BF16, F16, F32, assert_close, open_session, relative_error, run
from support.single_node import HALVES, ROUNDING, wide

gpu = pytest.mark.gpu

# (tokens, totals, capacity). With four heads to a group, decode takes up to 8 tokens and prefill the rest.
STEPS = {
    "decode": (1, (50,), 64),
    "split-decode": (1, (1, 64, 65, 700), 1000),
    "several-tokens": (5, (130,), 300),
    "prompt": (65, (65,), 65),
    "padded-prompts": (70, (70, 3, 33), 80),
    "split-chunk": (33, (600,), 700),
}
FEATURES = {
    "plain": {},
    "packed": {"packed": True, "pairs": 32},
    "rotary": {"pairs": 32, "attributes": {"scale": 0.2}},
    "interleaved": {"pairs": 32, "attributes": {"rotary_interleaved": 1}},
    "partial": {"pairs": 24},
    "partial-interleaved": {"pairs": 8, "attributes": {"rotary_interleaved": 1}},
    "softcap": {"attributes": {"softcap": 1.5}},
    "window": {"attributes": {"local_window_size": 20}},
    "long-window": {"sink": True, "attributes": {"local_window_size": 300}},
    "sink": {"sink": True},
    "smooth": {"attributes": {"smooth_softmax": 1}},
    "bidirectional": {"attributes": {"causal": 0}},
}
BIASES = {"bias": {"bias": (0, 0)}, "shared-bias": {"bias": (1, 1), "attributes": {"softcap": 1.5}}}
NORMS = {
    "norm": {"norm": True, "attributes": {"qk_norm_epsilon": 0.5}},
    "norm-rotary": {"norm": True, "pairs": 32, "attributes": {"q_norm_epsilon": 0.5, "k_norm_epsilon": 2.0}},
}
SLIDING = {"sliding_window_cache": 1, "local_window_size": 20}
CHUNKS = {
    "idle": Problem(1, (21, 9, 4), 32, valid=(1, 0, 1), pairs=32),
    "short": Problem(4, (70, 9, 2), 80, valid=(4, 0, 2), pairs=32),
    "long": Problem(70, (200, 9, 33, 130), 210, valid=(70, 0, 33, 1), pairs=32),
    "sliding": Problem(1, (1, 20, 21, 500), 20, pairs=32, sink=True, attributes=SLIDING),
    "sliding-slack": Problem(1, (26, 27, 28, 34, 35), 27, pairs=32, attributes=SLIDING),
    "sliding-step": Problem(5, (23,), 20, pairs=32, attributes=SLIDING),
    "sliding-prompt": Problem(150, (150,), 20, pairs=32, attributes=SLIDING),
    "sliding-chunks": Problem(70, (200, 31, 33, 130), 27, valid=(70, 0, 33, 1), pairs=32, attributes=SLIDING),
    "sliding-bias": Problem(5, (43,), 20, bias=(1, 0), attributes=SLIDING),
}
every_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


def verify(problem, x, output, keys, values):
    """Each token apart. Queries, keys, weights and the output are each rounded once."""
    bound = ROUNDING[problem.dtype]
    for entry in range(len(problem.totals)):
        expected, k, v = problem.formula(x, entry)
        stored = [
            problem.check_stored(x, name, cache[entry, :, : k.shape[1]], exact)
            for name, cache, exact in [("k", keys, k), ("v", values, v)]
        ]
        if problem.cache:
            expected = problem.formula(x, entry, stored)[0]
        errors = [relative_error(*pair) for pair in zip(output[entry], expected, strict=False)]
        assert np.max(errors, initial=0) <= 4 * bound
    assert np.isfinite(wide(output)).all()


def check(problem, x=None):
    x = x or problem.inputs()
    model, feeds = problem.model(x)
    verify(problem, x, *run(open_session(model, "gpu"), feeds))


class SharedCache:
    """A session whose tensors stay on the device, with past and present in one buffer."""

    def __init__(self, problem, x, graph=False):
        model, feeds = problem.model(x)
        self.session = open_session(model, "gpu", provider_options={"enable_cuda_graph": str(int(graph))})
        self.binding = self.session.io_binding()
        self.inputs = {}
        for name, array in feeds.items():
            role = INPUTS[int(name.removeprefix("in"))]
            if role == "total":
                self.binding.bind_cpu_input(name, array)
            else:
                self.inputs[role] = Buffer(array)
                bind(self.session, {name: self.inputs[role]}, {}, self.binding)
        self.outputs = [Buffer(np.full_like(x["q"], np.nan)), self.inputs["past_k"], self.inputs["past_v"]]
        bind(self.session, {}, {f"out{i}": buffer for i, buffer in enumerate(self.outputs)}, self.binding)

    def run(self, **changed):
        for name, array in changed.items():
            self.inputs[name].write(array)
        self.session.run_with_iobinding(self.binding)
        return [buffer.read() for buffer in self.outputs]


def check_shared(problem, x=None):
    x = x or problem.inputs()
    verify(problem, x, *SharedCache(problem, x).run())


def run_on_cpu(model, feeds):
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(
        None, feeds
    )


@pytest.mark.skipif(ort.__version__ < "1.32", reason="older CPU kernels lack some of these features")
@every_step
@pytest.mark.parametrize("feature", (FEATURES | BIASES).values(), ids=FEATURES | BIASES)
def test_the_formula_is_onnxruntimes(step, feature):
    problem = Problem(*step, dtype=F32, **feature)
    x = {name: np.nan_to_num(array) for name, array in problem.inputs().items()}
    verify(problem, x, *run_on_cpu(*problem.model(x)))


@gpu
@pytest.mark.skipif(ort.__version__ < "1.32", reason="older CPU kernels lack some of these features")
@pytest.mark.parametrize("stage", [1, 2], ids=["scores", "weights"])
@pytest.mark.parametrize("step", [(1, (9, 70), 80), (33, (100,), 100)], ids=["decode", "chunk"])
@pytest.mark.parametrize("name", ["packed", "softcap", "window", "sink", "smooth", "norm-rotary"])
def test_the_score_output_is_onnxruntimes(name, step, stage):
    problem = Problem(*step, **(FEATURES | NORMS)[name])
    problem.attributes = problem.attributes | {"qk_output": stage}
    x = problem.inputs()
    model, feeds = problem.model(x)
    *usual, scores = run(open_session(model, "gpu"), feeds)
    verify(problem, x, *usual)
    if problem.norm:  # which the runtime's CPU kernel lacks
        places = np.arange(problem.totals[-1] - problem.tokens, problem.totals[-1])
        values = np.repeat(problem.formula(x, -1)[2], problem.heads // problem.kv_heads, 0)
        seen = np.arange(problem.totals[-1]) <= places[:, None]
        weights = wide(scores[-1]) if stage == 2 else np.exp(wide(scores[-1])) * seen
        output = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1)
        return assert_close(usual[0][-1], output.reshape(problem.tokens, -1), 8 * ROUNDING[F16])
    in_float = {k: np.nan_to_num(v).astype(F32) if v.dtype == F16 else v for k, v in x.items()}
    assert_close(scores, run_on_cpu(*replace(problem, dtype=F32).model(in_float))[3], 4 * ROUNDING[F16])


@gpu
@every_step
@pytest.mark.parametrize("feature", (FEATURES | BIASES | NORMS).values(), ids=FEATURES | BIASES | NORMS)
def test_features(step, feature):
    check_shared(Problem(*step, **feature))


@pytest.mark.skipif(ort.__version__ < "1.32", reason="older CPU kernels lack these features")
@pytest.mark.parametrize("problem", CHUNKS.values(), ids=CHUNKS)
def test_the_formula_for_chunks_is_onnxruntimes(problem):
    problem = replace(problem, dtype=F32)
    x = {name: np.nan_to_num(array) for name, array in problem.inputs().items()}
    verify(problem, x, *map(np.nan_to_num, run_on_cpu(*problem.model(x))))  # it leaves padding unwritten


@gpu
@pytest.mark.parametrize("problem", CHUNKS.values(), ids=CHUNKS)
def test_padded_chunks_and_sliding_caches(problem):
    check_shared(problem)
    check(problem)


@gpu
@every_step
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_quantized_caches(step, cache, dtype):
    check_shared(Problem(*step, dtype=dtype, cache=cache, size=96, pairs=32, sink=True))
    check_shared(Problem(*step, dtype=dtype, cache=cache, size=256, by_channel=True))


@gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_quantized_cache_grows(tokens):
    check(Problem(tokens, (90,), cache="int4", by_channel=True))


@gpu
@pytest.mark.parametrize("name", [name for name in golden_cases("attention") if name.startswith("gqa")])
def test_matches_recorded_outputs_of_the_cuda_provider(name):
    check_golden("attention", name, 0.05 if "int" in name else 0.03)


@gpu
@every_step
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("size", [8, 40, 64, 72, 128, 136, 256, 264, 512])
def test_head_sizes(step, dtype, size):
    check_shared(Problem(*step, size=size, dtype=dtype, pairs=size // 16 * 8, norm=True, sink=True))


@gpu
@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (7, 1), (17, 1), (66, 2)])
@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 32, 129])
def test_group_sizes(heads, kv_heads, tokens):
    check_shared(Problem(tokens, (257,), 257, heads, kv_heads, size=128, pairs=64))


@gpu
@pytest.mark.parametrize(
    "problem",
    [
        Problem(1, (33000,), 33001, heads=8, kv_heads=1, size=128),
        Problem(2, tuple(range(2, 400, 2)), 400),
        Problem(1100, (1100,), 1100, heads=32, kv_heads=4, size=128, dtype=BF16, pairs=64, norm=True),
    ],
    ids=["context", "batch", "prompt"],
)
def test_large(problem):
    check_shared(problem)


@gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_more_tiles_than_multiprocessors(size):
    """On Hopper each block then takes several in turn."""
    check_shared(Problem(130, (130, 131, 256, 257, 300, 640) * 4, 640, heads=12, kv_heads=4, size=size))


@gpu
@pytest.mark.parametrize("tokens", [4, 40])
def test_a_cache_past_32_bits(tokens):
    if free_bytes() < 16 << 30:
        pytest.skip("needs 16 GiB of free device memory")
    problem = Problem(tokens, (tokens,), tokens, heads=6, kv_heads=3)
    x = problem.inputs()
    cache = SharedCache(problem, x)
    huge = [Buffer(np.broadcast_to(F16.type(0), (1, 3, (1 << 24) + 1, 64)), copy=False) for _ in "kv"]
    bind(cache.session, {"in3": huge[0], "in4": huge[1]}, {"out1": huge[0], "out2": huge[1]}, cache.binding)
    assert_close(cache.run()[0][0], problem.formula(x, 0)[0], 4 * ROUNDING[F16])


@gpu
@every_step
def test_separate_present(step):
    check(Problem(*step, pairs=32))
    check(Problem(*step[:2], pairs=32))


@gpu
@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_no_past(tokens):
    problem = Problem(tokens, (tokens,))
    check(problem, problem.inputs() | {"past_k": None, "past_v": None})


@gpu
@pytest.mark.parametrize("tokens", [6, 70])
def test_padding_attends_as_on_the_cpu(tokens):
    problem = Problem(tokens, (tokens, 3), pairs=32)
    model, feeds = problem.model(problem.inputs())
    assert_close(run(open_session(model, "gpu"), feeds)[0], run_on_cpu(model, feeds)[0], 4 * ROUNDING[F16])


@gpu
@every_step
def test_explicit_positions(step):
    problem = Problem(*step, pairs=32)
    x = problem.inputs()
    x["positions"] = np.random.default_rng(0).integers(
        0, len(x["cos"]), (len(problem.totals), problem.tokens)
    )
    check_shared(problem, x)


@gpu
@every_step
@pytest.mark.parametrize("size", [256, 512])
def test_large_scores_do_not_overflow(step, size):
    """Scores pass 100,000. The queries are whole numbers and the keys sixteenths, so sums are exact."""
    problem = Problem(*step, size=size, attributes={"scale": 1.0})
    x = problem.inputs()
    x["q"] = np.full_like(x["q"], 12)
    for name in ("k", "past_k"):
        x[name] = (32 + np.round(wide(x[name]) / 2) / 16).astype(F16)
    check_shared(problem, x)


@gpu
@pytest.mark.parametrize("tokens", [1, 4, 9])
def test_a_graph_replays_at_any_length(tokens):
    problem = Problem(tokens, (10,), 5000, pairs=32, norm=True)
    cache = SharedCache(problem, problem.inputs(), graph=True)
    for total in (10, 10, 11, 65, 1000, 5000, 12):
        x = replace(problem, totals=(total,)).inputs()
        verify(problem, x, *cache.run(last=x["last"], past_k=x["past_k"], past_v=x["past_v"]))


@gpu
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("graph", [False, True])
def test_a_length_that_does_not_fit_is_an_error_and_writes_nothing(tokens, graph):
    problem = Problem(tokens, (100,), 100, pairs=32)
    x = problem.inputs()
    cache = SharedCache(problem, x, graph)
    before = cache.run()
    for last in (100, -1, 2**31 - 1, -(2**31)):
        with pytest.raises(Exception, match=f"sequence is {last},"):
            cache.run(last=np.int32([last]))
        np.testing.assert_array_equal(cache.inputs["past_k"].read(), before[1])
    verify(problem, x, *cache.run(last=x["last"]))


@gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_bad_inputs_are_errors(tokens):
    problem = Problem(tokens, (100,), pairs=32)
    x = problem.inputs()
    for change, message in [
        ({"cos": x["cos"][:99], "sin": x["sin"][:99]}, "position 99 is outside"),
        ({"positions": np.full((1, tokens), -1)}, "position -1 is outside"),
        ({"past_k": x["past_k"][:, :, :9], "past_v": x["past_v"][:, :, :9]}, "sequence is 99,"),
        ({"query_seqlens": np.int32([tokens + 1])}, f"sequence is {tokens + 1},"),
        ({"query_seqlens": np.int32([-1])}, "sequence is -1,"),
        ({"bias": np.zeros((1, 1, tokens, 99), F16)}, "sequence is 99,"),
        ({"bias": np.zeros((1, 3, tokens, 100), F16)}, "attention_bias is"),
        ({"past_v": x["past_v"][:, :1]}, "past_value must be"),
        ({"k": x["k"][..., :64]}, "key must be"),
        ({"last": np.int32([99, 99])}, "seqlens_k must have 1 entries"),
    ]:
        with pytest.raises(Exception, match=message):
            check(problem, x | change)


@gpu
@pytest.mark.parametrize(
    ("fields", "more_inputs", "reason"),
    [
        ({"cache": "int8", "attributes": {"qk_output": 1}}, {}, "qk_output"),
        ({"size": 520}, {}, "head size"),
        ({"size": 24, "cache": "int8"}, {}, "multiple of 16"),
        ({"dtype": F32}, {}, "float32"),
    ],
)
def test_other_features_are_declined(fields, more_inputs, reason, capfd):
    problem = Problem(1, (3,), **fields)
    model, _ = problem.model(problem.inputs() | more_inputs, declare_shapes=True)
    with pytest.raises(Exception, match="fallback"):
        open_session(model, "gpu")
    assert reason in capfd.readouterr().err
