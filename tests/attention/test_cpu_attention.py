"""The CPU device's GroupQueryAttention against the formula."""

import numpy as np
import pytest

from attention.test_attention import FEATURES, NORMS, every_step, run_on_cpu, verify
from support.attention import INPUTS, Problem
from support.harness import F16, F32, assert_close, open_session, run, to_value


def open_problem(problem, x, **keywords):
    model, feeds = problem.model(x, declare_shapes=True)
    return open_session(model, "cpu", {"session.intra_op.allow_spinning": 0}, **keywords), feeds


def run_shared(session, feeds):
    """With past and present in one buffer, which is that of the feeds."""
    binding, values = session.io_binding(), {name: to_value(array) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    caches = [f"in{INPUTS.index(role)}" for role in ("past_k", "past_v")]
    binding.bind_output("out0")
    for index, name in enumerate(caches, 1):
        binding.bind_ortvalue_output(f"out{index}", values[name])
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy(), *(feeds[name] for name in caches)


def check_shared(problem):
    x = problem.inputs()
    verify(problem, problem.inputs(), *run_shared(*open_problem(problem, x)))


@every_step
@pytest.mark.parametrize("feature", (FEATURES | NORMS).values(), ids=FEATURES | NORMS)
def test_features(step, feature):
    check_shared(Problem(*step, dtype=F32, **feature))


@pytest.mark.parametrize("size", [16, 48, 80, 128, 256, 512])
@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (7, 1), (66, 1)])
def test_head_and_group_sizes(size, heads, kv_heads):
    for tokens in (1, 19):
        check_shared(
            Problem(tokens, (131,), 131, heads, kv_heads, size, F32, pairs=size // 16 * 8, sink=True)
        )


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_a_step_whose_keys_are_divided_among_threads(tokens, feature):
    """The first queries of the middle sequence see nothing of the last page."""
    check_shared(Problem(tokens, (1500, 5 * 64 + 3, 70), 1500, dtype=F32, **feature))


@every_step
def test_separate_present(step):
    for problem in (Problem(*step, dtype=F32, pairs=32), Problem(*step[:2], dtype=F32, pairs=32)):
        x = problem.inputs()
        output, keys, values = run(*open_problem(problem, x))
        verify(problem, x, output, keys, values)
        for entry, total in enumerate(problem.totals):
            assert not keys[entry, :, total:].any()


def test_no_past():
    problem = Problem(9, (9,), dtype=F32)
    x = problem.inputs() | {"past_k": None, "past_v": None}
    verify(problem, x, *run(*open_problem(problem, x)))


def test_large_scores_do_not_overflow():
    """Scores near 100,000. The queries are whole numbers and the keys sixteenths, so their sums are exact."""
    problem = Problem(5, (130,), size=256, dtype=F32, attributes={"scale": 1.0})
    x = problem.inputs()
    x["q"] = np.full_like(x["q"], 12)
    for name in ("k", "past_k"):
        x[name] = 32 + np.round(x[name] / 2) / 16
    verify(problem, x, *run(*open_problem(problem, x)))


def test_a_length_that_does_not_fit_is_an_error_and_writes_nothing():
    problem = Problem(4, (100,), 100, dtype=F32, pairs=32)
    x = problem.inputs()
    for last in (100, -1, 2**31 - 1, -(2**31)):
        with pytest.raises(Exception, match=f"seqlens_k is {last}"):
            run_shared(*open_problem(problem, x | {"last": np.int32([last])}))
    with pytest.raises(Exception, match="position 99 is outside"):
        run_shared(*open_problem(problem, x | {"cos": x["cos"][:99], "sin": x["sin"][:99]}))
    np.testing.assert_array_equal(x["past_k"], problem.inputs()["past_k"])


@pytest.mark.parametrize(
    ("fields", "more_inputs"),
    [
        ({"dtype": F16}, {}),
        ({"size": 528}, {}),
        ({"size": 40}, {}),
        ({"bias": (1, 1)}, {}),
        ({"valid": (1,)}, {}),
        ({"pairs": 32}, {"positions": np.int64([[1]])}),
    ],
)
def test_other_nodes_go_quietly_to_the_runtime(fields, more_inputs, capfd):
    problem = Problem(1, (3,), **{"dtype": F32} | fields)
    x = problem.inputs() | more_inputs
    output = run(*open_problem(problem, x, fallback=True))[0]
    assert_close(output, run_on_cpu(*problem.model(x))[0], 1e-6)
    assert "declined" not in capfd.readouterr().err
    with pytest.raises(Exception, match="fallback"):
        open_problem(problem, x)
