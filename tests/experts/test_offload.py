"""Offloaded expert layers against a float64 reference, on every path that a miss can take."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxruntime_ep_spillway as spillway
from support import driver, packed
from support.expert_stack import FLOAT16_BOUND, MIXED, OFFLOAD_BOUND, Runner, Stack, check
from support.harness import BF16, F32, assert_close
from support.runtime_models import run_options, since

pytestmark = pytest.mark.gpu

SOURCES = ["registered", "staged", "read"]


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
@pytest.mark.parametrize("source", SOURCES)
def test_prefill_decode_and_prefill_again(stack, stack_path, rng, source, cpu_execution, graphs):
    runner = Runner(
        stack,
        stack_path,
        0.2,
        graphs,
        host_source=source,
        cpu_execution=cpu_execution,
        quantize_activations=0,
    )
    check(runner, rng, [70, *[1, 1, 3, 8] * 5, 9, 300, 1], FLOAT16_BOUND)
    statistics = runner.statistics()
    assert statistics.misses > statistics.hits > 0
    assert statistics.hits + statistics.misses == 66 * len(MIXED) * stack.top_k
    assert statistics.promotions > 0


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_quality_does_not_depend_on_the_share(stack, stack_path, rng, share):
    runner = Runner(stack, stack_path, share, True, cpu_execution="enabled")
    for rows in (40, 1, 1, 5):
        feeds = stack.feeds(rng, rows)
        feeds["x0"][:, [3, 200]] *= 20
        assert_close(runner(feeds), stack.reference(feeds), OFFLOAD_BOUND)
    statistics = runner.statistics()
    assert (statistics.hits == 0, statistics.misses == 0) == (share == 0, share == 1)
    assert statistics.resident_bytes <= share * statistics.expert_bytes


@pytest.mark.parametrize("source", ["registered", "read"])
@pytest.mark.parametrize("fusion", [0, 1, 2])
def test_fused_banks_and_biases(tmp_path, rng, fusion, source):
    stack = Stack([("Q8_0", "Q8_0", "Q4_0")] * 2, width=160, inner=96, fusion=fusion)
    options = {"host_source": source, "cpu_execution": "enabled", "quantize_activations": 0}
    check(Runner(stack, stack.save(tmp_path), 0.3, **options), rng, [1, 1, 8, 50], FLOAT16_BOUND)


@pytest.mark.parametrize(("dtype", "bound"), [(BF16, 8 * FLOAT16_BOUND), (F32, FLOAT16_BOUND)])
def test_other_activation_types_with_weights_in_the_model(rng, dtype, bound):
    stack = Stack(MIXED[:2], dtype=dtype)
    runner = Runner(stack, stack.model, 0.3, cpu_execution="enabled", quantize_activations=0)
    check(runner, rng, [1, 4, 100], bound)


@pytest.mark.parametrize("start", [1, 6, 48, 2**32 + 32])
def test_weights_at_any_offset(stack, tmp_path, rng, start):
    runner = Runner(stack, stack.save(tmp_path, start), 0.25, cpu_execution="enabled", quantize_activations=0)
    check(runner, rng, [1, 2, 30], FLOAT16_BOUND)


def test_every_row_count_with_the_least_working_memory(tmp_path, rng):
    stack = Stack([("Q4_0", "Q4_0", "Q8_0")] * 2, width=96, inner=64)
    runner = Runner(
        stack, stack.save(tmp_path), 0.25, device_working_bytes=2**20 + 2**14, quantize_activations=0
    )
    check(runner, rng, range(1, 301), FLOAT16_BOUND)


def test_longer_decode_steps_and_narrow_waves(stack, stack_path, rng):
    runner = Runner(
        stack, stack_path, 0.25, async_max_tokens=20, prefill_wave_experts=1, cpu_execution="disabled"
    )
    check(runner, rng, [19, 21], FLOAT16_BOUND)
    statistics = runner.statistics()
    assert statistics.hits + statistics.misses == 19 * len(MIXED) * stack.top_k


@pytest.mark.parametrize("placement", ["adaptive", "static"])
def test_the_cache_follows_the_routes(stack, stack_path, rng, placement):
    runner = Runner(stack, stack_path, 0.3, True, placement=placement, cpu_execution="disabled")
    for favourites in ([12, 13, 14, 15], [8, 9, 10, 11]):
        for _ in range(150):
            runner(stack.feeds(rng, 1, favourites))
        before = runner.statistics()
        check(runner, rng, [1] * 5, FLOAT16_BOUND, favourites=favourites)
        assert runner.statistics().hits - before.hits == (80 if placement == "adaptive" else 0)
    assert (runner.statistics().promotions > 0) == (placement == "adaptive")


@pytest.mark.parametrize("share", [None, 0])
def test_traffic_counters(tmp_path, rng, share):
    stack = Stack([("Q8_0",) * 3], width=256)
    runner = Runner(stack, stack.save(tmp_path), share, cpu_execution="disabled", host_source="registered")
    expert = 3 * 256 * 256 // 32 * 34
    for rows in (3, 100):
        runner(stack.feeds(rng, rows, [1, 5, 7, 9]))
    statistics = runner.statistics()
    assert statistics.expert_bytes == 16 * expert
    assert statistics.routed_bytes == 103 * 4 * expert
    assert statistics.distinct_bytes == 2 * 4 * expert
    assert statistics.uploaded_bytes == (16 if share is None else 2 * 4) * expert
    assert statistics.hit_rate == (1 if share is None else 0)


def test_the_cpu_takes_bytes_off_the_link(stack, stack_path, rng):
    uploaded = {}
    for cpu_execution in ("enabled", "disabled"):
        runner = Runner(stack, stack_path, 0, cpu_execution=cpu_execution, cpu_threads=3)
        check(runner, rng, [1] * 4, OFFLOAD_BOUND)
        uploaded[cpu_execution] = runner.statistics().uploaded_bytes / runner.statistics().routed_bytes
    assert uploaded["enabled"] < 0.85 and uploaded["disabled"] == 1


def test_a_broken_router_row_spoils_only_itself(stack, stack_path, rng):
    runner = Runner(stack, stack_path, 0.25, quantize_activations=0)
    for rows in (5, 2048, 5):
        feeds = stack.feeds(rng, rows)
        expected = stack.reference({name: array[-2:] for name, array in feeds.items()})
        feeds["scores0"][:3] = np.array([np.nan, np.inf, -np.inf])[:, None]
        assert_close(runner(feeds)[-2:], expected, FLOAT16_BOUND)


def test_auto_keeps_what_fits_and_offloads_what_does_not(stack, stack_path, rng):
    roomy = Runner(stack, stack_path, mode="auto")
    tight = Runner(stack, stack_path, mode="auto", reserve_device_bytes=spillway.devices()[0].total_bytes)
    for runner in (roomy, tight):
        check(runner, rng, [1, 20], OFFLOAD_BOUND)
    assert (roomy.statistics().hit_rate, tight.statistics().hit_rate) == (1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_expert_bytes": 1000}, "device_expert_bytes allows 1000 bytes, too few for one expert"),
        (
            {"share": 0.2, "device_working_bytes": 1000},
            "device_working_bytes is 1000, but these experts need",
        ),
        ({"share": 0.2, "host_expert_bytes": 10**7, "allow_file_backing": 0}, "allow_file_backing forbids"),
        ({"share": 0.2, "host_expert_bytes": 1000}, "host_expert_bytes is 1000, but one row's experts take"),
        (
            {"share": 0.2, "host_expert_bytes": 10**7, "host_source": "staged"},
            "needs ep.spillway.host_source",
        ),
        (
            {"share": 0.2, "host_source": "staged", "cpu_execution": 0, "pinned_bytes": 10**5},
            "pinned_bytes leaves",
        ),
    ],
)
def test_budgets_that_are_too_small_fail_session_creation(stack, stack_path, rng, options, message):
    with pytest.raises(Exception, match=message):
        Runner(stack, stack_path, mode="required", **options)
    check(Runner(stack, stack_path, 0.2), rng, [1], OFFLOAD_BOUND)


def test_a_bounded_host_cache(stack, stack_path, rng):
    runner = Runner(stack, stack_path, 0.1, True, host_expert_bytes=3 << 20, quantize_activations=0)
    check(runner, rng, [1, 8, 1, 30, 2] * 3, FLOAT16_BOUND)
    with pytest.raises(Exception, match="from external data files"):
        Runner(stack, stack.model, 0.1, host_expert_bytes=3 << 20)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("rows", [1, 30])
def test_a_file_that_is_cut_short_fails_only_its_session(stack, tmp_path, rng, rows, source):
    runner = Runner(stack, stack.save(tmp_path), 0, True, host_source=source)
    os.truncate(tmp_path / "weights.bin", 100)
    with pytest.raises(Exception, match=r"cannot read .*weights\.bin"):
        runner(stack.feeds(rng, rows))
    check(Runner(stack, stack.save(tmp_path), 0, True, host_source=source), rng, [rows, rows], OFFLOAD_BOUND)


def test_a_late_answer_ends_the_run_with_an_error(tmp_path, rng):
    stack = Stack([("Q4_0",) * 3], experts=8, top_k=8, width=4096, inner=1024)
    options = {"host_source": "staged", "cpu_threads": 1, "quantize_activations": 0}
    runner = Runner(stack, stack.save(tmp_path), 0, doorbell_deadline_ms=1, **options)
    with pytest.raises(Exception, match="did not serve missed experts within 1 ms"):
        runner(stack.feeds(rng, 8))
    check(runner, rng, [9], FLOAT16_BOUND)


@since(26)
def test_a_prompt_cannot_be_captured(stack, stack_path, rng):
    runner, feeds = Runner(stack, stack_path, 0.25, True), stack.feeds(rng, 9)
    inputs, output = {name: driver.Buffer(array) for name, array in feeds.items()}, driver.Buffer(feeds["x0"])
    binding = driver.bind(runner.session, inputs, {stack.output: output})
    with pytest.raises(Exception, match="gpu_graph_id to -1"):
        runner.session.run_with_iobinding(binding, run_options(gpu_graph_id=99))
    check(runner, rng, [9, 1], OFFLOAD_BOUND)


def test_a_damaged_expert_is_named_when_first_used(tmp_path, rng):
    stack = Stack([("Q8_0",) * 3], width=64, inner=64, fusion=0)
    stack_path = stack.save(tmp_path)
    with (tmp_path / "weights.bin").open("r+b") as file:
        file.seek(9 * 64 * 2 * packed.block_size("Q8_0")[1])
        file.write(np.float16(np.inf).tobytes())
    with pytest.raises(Exception, match="not finite in expert 9, row 0, block 0"):
        Runner(stack, stack_path)
    runner = Runner(stack, stack_path, 0.25)
    check(runner, rng, [1, 20], OFFLOAD_BOUND, favourites=[0, 1, 14, 15])
    for rows in (1, 20):
        with pytest.raises(Exception, match="not finite in expert 9, row 0, block 0"):
            runner(stack.feeds(rng, rows, [9]))


def test_sessions_run_side_by_side(stack, stack_path):
    def work(seed):
        check(
            Runner(stack, stack_path, 0.2, True, cpu_threads=2),
            np.random.default_rng(seed),
            [20, *[1] * 20],
            OFFLOAD_BOUND,
        )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_sessions_end_in_any_order_with_copies_in_flight(stack, stack_path, rng, order):
    runners = {
        i: Runner(stack, stack_path, 0.2, True, host_source=source, cpu_threads=2)
        for i, source in enumerate(SOURCES)
    }
    for turn, leaving in enumerate(order):
        # The third use of an expert chooses its promotion, and the fourth step starts the copy.
        for staying in list(runners):
            check(runners[staying], rng, [1] * 4, OFFLOAD_BOUND, favourites=range(4 * turn + 4, 4 * turn + 8))
        del runners[leaving]


def test_idle_workers_sleep(stack, stack_path, rng):
    runner = Runner(stack, stack_path, 0.2, cpu_execution="enabled", cpu_threads=4)
    runner(stack.feeds(rng, 1))
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.03
