"""The C API of include/spillway.h, through ctypes."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .errors import SpillwayError

DEVICE_CPU = -1


class Memory(ctypes.Structure):
    _fields_ = (("total_bytes", ctypes.c_uint64), ("free_bytes", ctypes.c_uint64))


class Option(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_char_p) for name in ("key", "values", "default_value", "description"))


class Statistics(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            "hits",
            "misses",
            "promotions",
            "uploaded_bytes",
            "routed_bytes",
            "distinct_bytes",
            "expert_bytes",
            "resident_bytes",
            "read_bytes",
            "read_microseconds",
        )
    )


class Scenario(ctypes.Structure):
    _fields_ = (
        ("entries", ctypes.POINTER(ctypes.c_char_p)),
        *(
            (name, ctypes.c_int64)
            for name in ("free_bytes", "dense_bytes", "layers", "experts", "top_k", "width", "inner")
        ),
        ("names", ctypes.POINTER(ctypes.c_char_p)),
        ("formats", ctypes.c_void_p),
        ("tokens", ctypes.c_int64),
        ("routes", ctypes.c_void_p),
    )


class Forecast(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            "available_bytes",
            "expert_bytes",
            "cache_bytes",
            "working_bytes",
            "reserved_bytes",
            "cached_experts",
            "hits",
            "misses",
            "promotions",
            "lends",
        )
    )


class Ceilings(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_double) for name in ("device_memory", "upload", "host_read", "combined"))


def find_library() -> str:
    name = "libonnxruntime_ep_spillway.so"
    # An editable install keeps the library in a second folder of the package.
    for folder in sys.modules[__name__.rpartition(".")[0]].__path__:
        if (path := Path(folder, name)).exists():
            return str(path.absolute())
    raise SpillwayError(f"{name} is not in {Path(__file__).parent}; build it with `pip install .`")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(find_library())


def _raise_if_failed(message: bytes | None) -> None:
    if message:
        raise SpillwayError(message.decode(errors="replace"))


def _call(name: str, *arguments: object) -> None:
    function = getattr(_library(), name)
    function.restype = ctypes.c_char_p
    _raise_if_failed(function(*arguments))


def _fill(name: str, subject: object, result: ctypes.Structure) -> None:
    _call(name, subject, ctypes.byref(result), ctypes.c_size_t(ctypes.sizeof(result)))


def memory(device: int) -> Memory:
    _fill("spillway_get_memory", ctypes.c_int32(device), result := Memory())
    return result


def options() -> list[Option]:
    _call("spillway_count_options", ctypes.byref(count := ctypes.c_size_t()))
    table = [Option() for _ in range(count.value)]
    for index, option in enumerate(table):
        _fill("spillway_get_option", ctypes.c_size_t(index), option)
    return table


def check_weight_format(gguf_type: int, what: str) -> None:
    _call("spillway_check_weight_format", ctypes.c_int64(gguf_type), what.encode())


def statistics(session_id: str) -> Statistics:
    _fill("spillway_get_statistics", session_id.encode(), result := Statistics())
    return result


def strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    """An array that ends with null."""
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts))


def simulate(scenario: Scenario) -> Forecast:
    result = Forecast()
    sizes = [ctypes.c_size_t(ctypes.sizeof(struct)) for struct in (scenario, result)]
    _call("spillway_simulate", ctypes.byref(scenario), sizes[0], ctypes.byref(result), sizes[1])
    return result


def ceilings(device: int) -> Ceilings:
    _fill("spillway_measure_ceilings", ctypes.c_int32(device), result := Ceilings())
    return result


# GPU memory for the engine. plugin/ort/buffers.cc has the other side.


def allocate(
    device: int, size: int, budget: tuple[str, int], purpose: str, *, pinned: bool, sparse: bool
) -> tuple[int, int]:
    """`budget` is a group and its limit. Returns what `free` and `hold` take, and the address."""
    owner, address = ctypes.c_void_p(), ctypes.c_void_p()
    _call(
        "spillway_private_allocate",
        *(ctypes.c_int32(device), ctypes.c_int64(size), ctypes.c_int32(pinned), ctypes.c_int32(sparse)),
        *(budget[0].encode(), ctypes.c_int64(budget[1]), purpose.encode()),
        *(ctypes.byref(owner), ctypes.byref(address)),
    )
    return owner.value or 0, address.value or 0


def free(owner: int) -> None:
    _call("spillway_private_free", ctypes.c_void_p(owner))


def hold(device: int, owner: int, pitch: int, size: int, rows: int) -> None:
    sizes = map(ctypes.c_int64, (pitch, size, rows))
    _call("spillway_private_hold", ctypes.c_int32(device), ctypes.c_void_p(owner), *sizes)


def maps_pages(device: int) -> bool:
    _call("spillway_private_maps_pages", ctypes.c_int32(device), ctypes.byref(result := ctypes.c_int32()))
    return bool(result.value)


@contextmanager
def watching_load(on_progress: Callable[[int, int], None]) -> Iterator[None]:
    """While this thread opens a GPU session, it is told how many of how many bytes have been loaded."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(on_progress)
    _call("spillway_private_watch_loading", callback)
    try:
        yield
    finally:
        _call("spillway_private_watch_loading", None)


def clear(device: int, address: int, size: int) -> None:
    _call("spillway_private_clear", ctypes.c_int32(device), ctypes.c_void_p(address), ctypes.c_int64(size))


@functools.cache
def _copier(keeps_lock: bool) -> Callable[..., bytes | None]:
    function = (ctypes.PyDLL if keeps_lock else ctypes.CDLL)(find_library()).spillway_private_copy
    function.argtypes = ctypes.c_int32, *(ctypes.c_void_p, ctypes.c_int64) * 2, ctypes.c_int64, ctypes.c_int64
    function.restype = ctypes.c_char_p
    return function


def copy(device: int, to: int, to_pitch: int, source: int, source_pitch: int, size: int, rows: int) -> None:
    """A small copy keeps Python's lock, since getting that back from another thread would take longer."""
    _raise_if_failed(_copier(size * rows < 2**16)(device, to, to_pitch, source, source_pitch, size, rows))


@functools.cache
def _writer() -> Callable[..., bytes | None]:
    function = ctypes.PyDLL(find_library()).spillway_private_write_before_run
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64), ctypes.c_char_p
    return function


def write_before_run(to: int | None, data: bytes) -> None:
    _raise_if_failed(_writer()(to, data, len(data)))


# The draw of a token. plugin/cpu/race.h describes these. Arrays are given as their bytes.


@functools.cache
def _racer() -> Callable[..., int]:
    function = ctypes.PyDLL(find_library()).spillway_private_race
    function.argtypes = *[ctypes.c_char_p] * 2, ctypes.c_int64, *[ctypes.c_double] * 3, ctypes.c_uint64
    function.restype = ctypes.c_int64
    return function


def race(logits: bytes, tokens: bytes, temperature: float, top_p: float, min_p: float, stream: int) -> int:
    """Of float32 logits and int64 tokens."""
    winner = _racer()(logits, tokens, len(logits) // 4, temperature, top_p, min_p, stream)
    if winner < 0:
        raise MemoryError
    return winner


def waiting_times(tokens: bytes, stream: int) -> "ctypes.Array[ctypes.c_double]":
    times = (ctypes.c_double * (len(tokens) // 8))()
    _library().spillway_private_waiting_times(
        tokens, ctypes.c_int64(len(times)), ctypes.c_uint64(stream), times
    )
    return times
