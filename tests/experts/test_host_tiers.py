"""Experts in pinned slots, pageable slots and the file; and machines that only an imitation can stand for."""

import ctypes
import os

import onnxruntime as ort
import psutil
import pytest

import onnxruntime_ep_spillway as spillway
from experts.test_offload_options import cached_share, evict
from support.expert_stack import FLOAT16_BOUND, Runner, Stack, check

pytestmark = pytest.mark.gpu

MIB = 1 << 20
EXACT = {"quantize_activations": 0}


@pytest.fixture
def imitate(monkeypatch):
    if not hasattr(ctypes.CDLL(spillway.get_library_path()), "spillway_private_imitates"):
        pytest.skip("needs a build with SPILLWAY_IMITATIONS")
    return lambda name: monkeypatch.setenv(
        "SPILLWAY_IMITATE", f"{os.environ.get('SPILLWAY_IMITATE', '')} {name}"
    )


@pytest.fixture
def info(capfd):
    """Reads what has been logged since the last call."""
    ort.set_default_logger_severity(1)
    yield lambda: capfd.readouterr().err
    ort.set_default_logger_severity(2)


def drift(runner, rng, steps=40):
    for step in range(steps):
        rows = 30 if step % 13 == 12 else 1 + step % 3 * (step % 2)
        check(runner, rng, [rows], FLOAT16_BOUND, favourites=[step // 8 % 16, 15 - step // 11 % 16])


@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
@pytest.mark.parametrize(
    "options",
    [
        {"host_expert_bytes": 12 * MIB},
        {"host_expert_bytes": 20 * MIB, "pinned_bytes": 9 * MIB},
        {"host_source": "staged", "pinned_bytes": 9 * MIB},
    ],
    ids=["pinned", "partly pinned", "mapped"],
)
def test_every_tier_gives_the_same_results(stack, stack_path, rng, options, cpu_execution):
    runner = Runner(stack, stack_path, 0.2, True, cpu_execution=cpu_execution, **options, **EXACT)
    drift(runner, rng)
    assert runner.statistics().promotions > 0


def test_the_gpu_reads_pinned_slots_itself(stack, stack_path, rng):
    runner = Runner(stack, stack_path, 0, True, host_source="read", cpu_execution="enabled", **EXACT)
    check(runner, rng, [8] * 4 + [1] * 3, FLOAT16_BOUND)
    before = runner.statistics()
    check(runner, rng, [1] * 10, FLOAT16_BOUND)
    after = runner.statistics()
    assert after.uploaded_bytes > before.uploaded_bytes and 0 < after.read_bytes <= after.expert_bytes


def test_ram_that_holds_what_the_device_lacks_spares_the_file(tmp_path, rng):
    """Experts that leave the device go to RAM, so only those that were never in memory are read."""
    stack = Stack([("Q8_0",) * 3] * 2, experts=64, width=128, inner=64)
    size = 2 * 64 * 3 * 128 * 64 * 34 // 32
    runner = Runner(stack, stack.save(tmp_path), 0.5, True, host_expert_bytes=size * 3 // 4, **EXACT)
    for first in [*range(32, 64, 4), *range(0, 64, 4)]:
        check(runner, rng, [1] * 8, FLOAT16_BOUND, favourites=range(first, first + 4))
    statistics = runner.statistics()
    assert statistics.promotions > 40 and size / 2 <= statistics.read_bytes < size * 0.55


def test_a_model_of_four_times_its_ram_stays_within_that(info, tmp_path, rng):
    stack, limit = Stack([("F32",) * 3] * 2, experts=64, width=512, inner=256), 48 * MIB
    runner = Runner(stack, stack.save(tmp_path), 0, host_expert_bytes=limit, **EXACT)
    assert "host source read (48 MiB of slots, 48 pinned)" in info()
    check(runner, rng, [1, 2] * 10 + [20], FLOAT16_BOUND)
    assert runner.statistics().expert_bytes == 4 * limit < runner.statistics().read_bytes
    mapped = [
        each.rss for each in psutil.Process().memory_maps() if each.path == str(tmp_path / "weights.bin")
    ]
    assert mapped and sum(mapped) < 0.1 * limit


def test_under_wsl2_a_file_has_another_address_on_the_device(imitate, info, stack, stack_path, rng):
    imitate("wsl2")
    runner = Runner(stack, stack_path, 0.2, True, cpu_execution="disabled")
    assert "host source registered" in info()
    drift(runner, rng, 15)


@pytest.mark.parametrize("cpu_execution", ["enabled", "disabled"])
def test_under_wsl2_the_most_used_experts_are_pinned(
    imitate, info, tmp_path, rng, monkeypatch, cpu_execution
):
    imitate("wsl2")
    monkeypatch.setenv("SPILLWAY_PINNED_MIB", "200")
    stack = Stack([("F32",) * 3] * 2, experts=64, width=512, inner=256)
    runner = Runner(stack, stack.save(tmp_path), 0.1, True, cpu_execution=cpu_execution, **EXACT)
    assert "misses will be slower, with host source staged (" in info()
    drift(runner, rng, 15)


def test_a_display_keeps_memory_and_shortens_the_deadline(imitate, stack, stack_path, rng):
    usual = spillway.devices()[0]
    imitate("display")
    assert spillway.devices()[0].free_bytes <= usual.total_bytes - 512 * MIB
    drift(Runner(stack, stack_path, 0.2, True, **EXACT), rng, 5)


def test_unified_memory_holds_the_experts_once(imitate, info, stack, tmp_path, rng):
    imitate("unified")
    assert spillway.devices()[0].free_bytes < psutil.virtual_memory().total
    path = stack.save(tmp_path)
    drift(Runner(stack, path, 0.5, True, **EXACT), rng, 15)
    assert "host source read" in info()
    evict(tmp_path / "weights.bin")
    if cached_share(tmp_path / "weights.bin") < 0.1:  # else the folder is in memory
        check(Runner(stack, path), rng, [1], FLOAT16_BOUND)
        assert cached_share(tmp_path / "weights.bin") < 0.5
