"""The declared slice of ONNX Runtime's ABI, and what the library exports.

data/ort-abi.tsv lists the members of the runtime's tables at API version 32, with their offsets.
"""

import csv
import ctypes
import re
import subprocess
from pathlib import Path

import pytest

import onnxruntime_ep_spillway as spillway
from onnxruntime_ep_spillway import _binding

INCLUDE = Path(__file__).parents[2] / "include"
with (Path(__file__).parents[1] / "data" / "ort-abi.tsv").open() as file:
    ABI = list(csv.DictReader(file, delimiter="\t"))


def test_functions_are_at_their_positions():
    text = (INCLUDE / "ort_functions.h").read_text()
    slots = re.findall(r"constexpr (Core|Ep)<(\d+), (\d+),[^;]*>\s+(\w+);", text)
    assert len(slots) == text.count("constexpr") > 0
    known = {(row["struct"], row["member"]): (row["index"], row["since"] or "1.1") for row in ABI}
    for table, index, since, name in slots:
        assert known[{"Core": "OrtApi", "Ep": "OrtEpApi"}[table], name] == (index, f"1.{since}"), name


@pytest.mark.parametrize("name", sorted({row["struct"] for row in ABI} - {"OrtApi", "OrtEpApi"}))
def test_callback_tables_have_the_runtimes_layout(name):
    text = re.sub(r"//.*", "", (INCLUDE / "ort_types.h").read_text())
    body = re.search(rf"struct {name} {{(.*?);\s*}};", text, re.DOTALL)[1]
    declared, offset = [], 0
    for member in body.split(";"):
        callback = re.search(r"\(\*(\w+)\)", member)
        size = 4 if not callback and "uint32_t" in member else 8
        offset += -offset % size
        declared.append((callback[1] if callback else member.split()[-1], offset))
        offset += size
    assert declared == [(row["member"], int(row["offset"])) for row in ABI if row["struct"] == name]


def test_only_the_entry_points_and_the_c_api_are_exported():
    """And what the package's own engine calls, which is no part of the API."""
    listing = subprocess.check_output(["nm", "-D", "--defined-only", spillway.get_library_path()], text=True)
    declared = re.findall(r"(spillway_\w+)\(", (INCLUDE / "spillway.h").read_text())
    assert {line.split()[-1] for line in listing.splitlines() if " spillway_private_" not in line} == {
        "CreateEpFactories",
        "ReleaseEpFactory",
        "RegisterCustomOps",
        *declared,
    }


@pytest.mark.parametrize(
    "struct",
    [
        getattr(_binding, name)
        for name in ("Memory", "Option", "Statistics", "Scenario", "Forecast", "Ceilings")
    ],
)
def test_python_declares_the_c_structs(struct):
    body = re.search(
        rf"struct Spillway{struct.__name__} {{(.*?)}}", (INCLUDE / "spillway.h").read_text(), re.DOTALL
    )
    assert [field[0] for field in struct._fields_] == re.findall(r"(\w+);", body[1])


def test_c_api_serves_older_and_newer_callers():
    older, newer = ((ctypes.c_uint64 * 3)(7, 7, 7) for _ in range(2))
    _binding._call("spillway_get_memory", _binding.DEVICE_CPU, older, ctypes.c_size_t(8))
    _binding._call("spillway_get_memory", _binding.DEVICE_CPU, newer, ctypes.c_size_t(24))
    total = _binding.memory(_binding.DEVICE_CPU).total_bytes
    assert list(older) == [total, 7, 7]
    assert (newer[0], newer[2]) == (total, 0)


def test_c_api_returns_its_errors():
    size = ctypes.c_size_t
    with pytest.raises(spillway.SpillwayError, match="no option 1000"):
        _binding._call("spillway_get_option", size(1000), ctypes.byref(_binding.Option()), size(32))
    with pytest.raises(spillway.SpillwayError, match="null"):
        _binding._call("spillway_get_option", size(0), None, size(32))
    with pytest.raises(spillway.SpillwayError, match="null"):
        _binding._call("spillway_get_statistics", None, None, size(0))
    with pytest.raises(spillway.SpillwayError, match=r"cuda|no GPU support"):
        _binding.memory(1000)
