"""Each offload option and run entry, by its effect."""

import ctypes
import gc
import mmap
import os
import struct
import time

import numpy as np
import onnxruntime as ort
import pytest

from support import driver
from support.expert_stack import FLOAT16_BOUND, OFFLOAD_BOUND, Runner, Stack, check
from support.harness import assert_close, relative_error

pytestmark = pytest.mark.gpu

MIB = 1 << 20
WARM_UP, NEW_TURN = "ep.cuda.qmoe_in_warmup", "ep.cuda.qmoe_prefill_new_turn"
FIRST, MIDDLE, LAST = [0, 1, 2, 3], [6, 7, 8, 9], [12, 13, 14, 15]


@pytest.fixture(scope="module")
def even():
    """Two layers of 16 experts of one size. A quarter is resident as experts 0 to 3 of each."""
    return Stack([("Q8_0",) * 3] * 2, width=256)


@pytest.fixture
def path(even, tmp_path):
    return even.save(tmp_path)


def hits(runner, rng, favourites):
    """How many of one decode step's routes hit."""
    before = runner.statistics().hits
    check(runner, rng, [1], OFFLOAD_BOUND, favourites=favourites)
    return runner.statistics().hits - before


def profile(pairs, layers=2, experts=16, magic=0x50525453, version=1):
    header = struct.pack("<6I", magic, version, layers, experts, layers * experts, len(pairs))
    return header + b"".join(struct.pack("<2H", *pair) for pair in pairs)


@pytest.mark.parametrize("placement", ["static", "adaptive"])
def test_a_profile_chooses_the_first_fill(even, path, rng, placement):
    pairs = [(0, expert) for expert in MIDDLE + LAST] + [(1, 5)]
    path.with_name("my profile.bin").write_bytes(profile(pairs))
    runner = Runner(even, path, 0.25, popularity_file="my profile.bin", placement=placement)
    assert [hits(runner, rng, favourites) for favourites in (LAST, MIDDLE, FIRST)] == [4, 4, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot open"),
        (b"", "only 0 bytes"),
        (profile([], magic=7), "not an expert profile"),
        (profile([], version=2), "version is 2"),
        (profile([], layers=3), "for 3 layers of 16 experts, but the model has 2 of 16"),
        (profile([(0, 1), (1, 1)])[:-1], "header implies 32"),
        (profile([(0, 16)]), "expert 16 of layer 0, which the model lacks"),
        (profile([(1, 1), (1, 1)]), "twice"),
    ],
)
def test_a_bad_profile_is_refused_by_name(even, path, content, cause):
    if content is not None:
        path.with_name("bad.bin").write_bytes(content)
    with pytest.raises(Exception, match=rf"popularity_file .*bad\.bin cannot be used: .*{cause}"):
        Runner(even, path, 0.25, popularity_file="bad.bin")


def test_source_root_is_where_experts_and_profiles_are_read(even, path, rng):
    (root := path.with_name("fast disk")).mkdir()
    with pytest.raises(Exception, match=r"cannot open .*fast disk/weights\.bin"):
        Runner(even, path, 0.25, source_root="fast disk")
    even.save(root)
    (root / "p.bin").write_bytes(profile([(layer, expert) for layer in (0, 1) for expert in LAST]))
    runner = Runner(even, path, 0.25, source_root="fast disk", popularity_file="p.bin", host_source="read")
    os.truncate(path.with_name("weights.bin"), 0)
    assert (hits(runner, rng, LAST), hits(runner, rng, FIRST)) == (8, 0)


@pytest.mark.parametrize(
    ("overrides", "resident", "hit"),
    [
        ("layer0:max_resident_slots=1", 17, 5),
        ("*:max_resident_slots=2", 4, 4),
        (" *:max_resident_slots=3; layer1:device_expert_bytes=300000, max_resident_slots=9 ;", 4, 4),
    ],
)
def test_node_overrides_cap_single_layers(even, path, rng, overrides, resident, hit):
    runner = Runner(even, path, mode="auto", node_overrides=overrides)
    statistics = runner.statistics()
    assert statistics.resident_bytes * 32 == statistics.expert_bytes * resident
    for _ in range(100):
        runner(even.feeds(rng, 1, LAST))
    assert hits(runner, rng, LAST) == hit


def test_an_override_of_an_unknown_node_is_refused(even, path):
    with pytest.raises(Exception, match="node_overrides names 'layer7'"):
        Runner(even, path, 0.25, node_overrides="layer7:max_resident_slots=1")


@pytest.mark.parametrize(
    "options",
    [
        {"min_expert_weight": 0.22},
        {"min_expert_weight": 0.22, "skip_tail_cold_only": 0},
        {"min_expert_weight": 1},
        {"tail_substitution_threshold": 0.25, "tail_substitution_min_rank": 2},
        {"tail_substitution_threshold": 2, "tail_substitution_min_rank": 0},
        {"tail_substitution_threshold": 0.15, "tail_substitution_min_rank": 1, "min_expert_weight": 0.25},
    ],
    ids=str,
)
def test_pruning_and_substitution(even, path, rng, options):
    def reroute(chosen, weights, scores):
        for row in range(len(chosen)):
            spare = [e for e in np.argsort(-scores[row]) if e in FIRST and e not in chosen[row]]
            for rank, weight in enumerate(weights[row]):
                weak = weight < options.get("tail_substitution_threshold", 0)
                if (
                    weak
                    and rank >= options["tail_substitution_min_rank"]
                    and chosen[row, rank] not in FIRST
                    and spare
                ):
                    chosen[row, rank] = spare.pop(0)
                spared = chosen[row, rank] in FIRST and options.get("skip_tail_cold_only", 1)
                if rank > 0 and weight < options.get("min_expert_weight", 0) and not spared:
                    weights[row, rank] = 0
        return chosen, weights

    runner = Runner(even, path, 0.25, True, placement="static", quantize_activations=0, **options)
    for rows in (1, 1, 8, 8):
        feeds = even.feeds(rng, rows)
        assert_close(result := runner(feeds), even.reference(feeds, reroute), FLOAT16_BOUND)
    assert relative_error(result, even.reference(feeds)) > 10 * FLOAT16_BOUND
    check(runner, rng, [9], FLOAT16_BOUND)  # a prompt is exact


@pytest.mark.parametrize("placement", ["adaptive", "static"])
def test_a_prompt_fills_the_cache_for_its_reply(even, path, rng, placement):
    runner = Runner(even, path, 0.25, placement=placement, cpu_execution="disabled")
    check(runner, rng, [50], FLOAT16_BOUND, favourites=LAST)
    assert hits(runner, rng, LAST) == (8 if placement == "adaptive" else 0)
    check(runner, rng, [50, 1], FLOAT16_BOUND)


def test_a_run_that_is_marked_as_a_prompt_is_no_decode_step(even, path, rng):
    runner = Runner(even, path, 0.25, async_max_tokens=64)
    for rows, prompt, counted in [(20, 1, False), (20, 0, True), (8, 1, True)]:
        before, feeds = runner.statistics().misses, even.feeds(rng, rows)
        assert_close(runner(feeds, **{"ep.spillway.prompt": prompt}), even.reference(feeds), OFFLOAD_BOUND)
        assert (runner.statistics().misses > before) == counted


def test_a_warm_up_leaves_no_trace(even, path, rng):
    runner = Runner(even, path, 0.25, True)
    before = runner.statistics()
    runner(even.feeds(rng, 50, LAST), **{WARM_UP: 1})
    runner.session.set_ep_dynamic_options({WARM_UP: "1"})  # a replay sees no run entry
    for _ in range(20):
        runner(even.feeds(rng, 1, LAST))
    runner.session.set_ep_dynamic_options({WARM_UP: "0"})
    assert runner.statistics() == before
    assert hits(runner, rng, FIRST) == 8


@pytest.mark.parametrize("how", ["not", "run entry", "dynamic option"])
def test_a_new_turn_lets_a_short_prompt_outweigh_the_past(even, path, rng, how):
    runner = Runner(even, path, 0.25, cpu_execution="disabled")
    runner(even.feeds(rng, 200, FIRST))
    if how == "dynamic option":
        runner.session.set_ep_dynamic_options({NEW_TURN: "1"})
    runner(even.feeds(rng, 12, LAST), **({NEW_TURN: 1} if how == "run entry" else {}))
    assert hits(runner, rng, LAST) == (0 if how == "not" else 8)


def test_deterministic_bits_do_not_depend_on_the_cache(stack, stack_path, rng):
    runners = [Runner(stack, stack_path, share, deterministic=1) for share in (0, 0.3, 0.8, 1)]
    for rows in (1, 5, 12, 200, 1, 12, 200):
        feeds = stack.feeds(rng, rows, [int(rng.integers(16))])
        results = [runner(feeds) for runner in runners]
        assert_close(results[0], stack.reference(feeds), FLOAT16_BOUND)
        assert all(np.array_equal(result, results[0]) for result in results)
    for conflict in ({"cpu_execution": "enabled"}, {"min_expert_weight": 0.1}):
        with pytest.raises(Exception, match="deterministic rules out"):
            Runner(stack, stack_path, 0.3, deterministic=1, **conflict)


@pytest.mark.parametrize(("host_working_bytes", "shared"), [(64 * MIB, True), (1, False)])
def test_the_cpu_takes_experts_of_a_prompt_as_its_memory_allows(even, path, rng, host_working_bytes, shared):
    options = {
        "cpu_execution": "enabled",
        "quantize_activations": 0,
        "host_source": "registered",
        "host_working_bytes": host_working_bytes,
    }
    runner = Runner(even, path, 0, **options)
    check(runner, rng, [300], FLOAT16_BOUND)
    statistics = runner.statistics()
    assert (statistics.uploaded_bytes < statistics.distinct_bytes) == shared


def test_a_prompt_beyond_the_working_memory_runs_in_parts(even, path, rng):
    passes = []
    for working in (2 * MIB, 64 * MIB):
        runner = Runner(even, path, 0, device_working_bytes=working, cpu_execution="disabled")
        check(runner, rng, [1000], FLOAT16_BOUND)
        passes.append(runner.statistics().uploaded_bytes / runner.statistics().expert_bytes)
    assert passes[0] > 2 and passes[1] == 1


def test_a_step_of_several_rows_reads_each_miss_once(even, path, rng):
    runner = Runner(even, path, 0, cpu_execution="disabled")
    check(runner, rng, range(2, 9), FLOAT16_BOUND)
    statistics = runner.statistics()
    assert statistics.uploaded_bytes == statistics.distinct_bytes < statistics.routed_bytes


def test_auto_plans_within_the_limit_and_logs_its_plan(stack, stack_path, rng, capfd):
    ort.set_default_logger_severity(1)
    try:
        options = {"mode": "auto", "gpu_device_mem_limit": 32 * MIB}
        runners = [Runner(stack, stack_path, reserve_device_bytes=size * MIB, **options) for size in (8, 16)]
    finally:
        ort.set_default_logger_severity(2)
    assert capfd.readouterr().err.count("of experts on the GPU") == 2
    larger, smaller = (runner.statistics().resident_bytes for runner in runners)
    assert 7 * MIB < larger - smaller < 9 * MIB and larger < 24 * MIB
    check(runners[0], rng, [1, 100], OFFLOAD_BOUND)


def test_the_limit_covers_activations_too(even, path, rng):
    runner = Runner(even, path, 0.25, gpu_device_mem_limit=24 * MIB)
    with pytest.raises(Exception, match="gpu_device_mem_limit leaves"):
        runner(even.feeds(rng, 50000))
    check(runner, rng, [1, 100], OFFLOAD_BOUND)


def test_a_group_shares_one_limit(stack, stack_path, rng):
    group = {"budget_group": "pair", "gpu_device_mem_limit": 36 * MIB}
    target = Runner(stack, stack_path, **group)
    with pytest.raises(Exception, match="out of device memory"):
        Runner(stack, stack_path, **group)
    with pytest.raises(Exception, match="budget group 'pair' has a limit"):
        Runner(stack, stack_path, budget_group="pair", gpu_device_mem_limit=2**40)
    draft = Runner(stack, stack_path, mode="auto", budget_group="pair")
    assert 0 < draft.statistics().resident_bytes < 36 * MIB - target.statistics().resident_bytes
    for runner in (target, draft):
        check(runner, rng, [1, 20], OFFLOAD_BOUND)
    del target, runner
    gc.collect()
    check(Runner(stack, stack_path, 0.5, **group), rng, [1], OFFLOAD_BOUND)


def cached_share(file):
    mapping = np.memmap(file, mode="r")
    pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mincore(mapping.ctypes, ctypes.c_size_t(len(mapping)), pages.ctypes) == 0
    return (pages & 1).mean()


def evict(file):
    with file.open("rb") as handle:
        os.fsync(handle.fileno())
        os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
def test_a_file_on_disk_is_registered_only_once_it_has_been_read(tmp_path, rng, capfd, cpu_execution):
    if driver.has_unified_memory():
        pytest.skip("unified memory keeps no copy of the file to register")
    stack = Stack([("F32",) * 3], experts=64, width=1024, inner=256)
    path = stack.save(tmp_path)
    evict(tmp_path / "weights.bin")
    if cached_share(tmp_path / "weights.bin") > 0.5:
        pytest.skip("the temporary folder is in memory")
    ort.set_default_logger_severity(1)
    try:
        runner = Runner(stack, path, 0.05, True, cpu_execution=cpu_execution)
        assert cached_share(tmp_path / "weights.bin") < 0.5
        assert "host source staged" in capfd.readouterr().err
        deadline = time.monotonic() + 60
        while "host source is now registered" not in capfd.readouterr().err:
            assert time.monotonic() < deadline
            check(runner, rng, [1], FLOAT16_BOUND)
    finally:
        ort.set_default_logger_severity(2)
    check(runner, rng, [1, 1, 30], FLOAT16_BOUND)
