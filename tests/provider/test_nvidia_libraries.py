"""cuBLASLt and cuDNN: the ABI that the plugin declares, and running without them."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from provider.test_loading import in_new_process
from support.dense import check, on_gpu
from support.harness import F16, F32
from support.single_node import normal

SOURCES = Path(__file__).parents[2] / "plugin" / "cuda" / "onnx" / "dense"
CONSTANT = re.compile(r"\b(CU[A-Z0-9_]+)(?: CUDNN_DEPRECATED_ENUM)? *= *(\d+)")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("cublas_abi.h", ["cublasLt.h", "cublas_api.h", "library_types.h"]),
        ("cudnn_abi.h", ["cudnn_graph.h"]),
    ],
)
def test_the_declared_constants_are_nvidias(ours, theirs):
    wheels = find_spec("nvidia")
    folders = [Path(folder) for folder in wheels.submodule_search_locations] if wheels else []
    headers = {path.name: path for folder in folders for path in folder.glob("*/include/*.h")}
    if not headers.keys() >= set(theirs):
        pytest.skip("the extra `nvidia` is not installed")
    real = {entry for name in theirs for entry in CONSTANT.findall(headers[name].read_text())}
    declared = set(CONSTANT.findall((SOURCES / ours).read_text()))
    assert len(declared) > 20
    assert not declared - real


def libraries_opened_by_decoding():
    check("MatMul", [normal((1, 64), F16), normal((64, 32), F16)])
    return re.findall("libcublas|libcudnn", Path("/proc/self/maps").read_text())


@pytest.mark.gpu
def test_decoding_opens_neither():
    assert in_new_process(f"import {__name__} as t; print(t.libraries_opened_by_decoding())").strip() == "[]"


def run_without_libraries():
    check("MatMul", [normal((200, 64), F16), normal((64, 32), F16)])
    for operator in ("MatMul", "Conv"):
        with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
            on_gpu(operator, [np.ones((1, 1, 1), F32)] * 2)


@pytest.mark.gpu
def test_without_them_half_products_run_and_others_name_the_extra(tmp_path):
    """The loader stops at the first file of a library's name, even an empty one."""
    for name in ("libcublasLt.so.13", "libcudnn.so.9"):
        (tmp_path / name).touch()
    paths = {
        "LD_LIBRARY_PATH": os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")]),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", f"import {__name__} as t; t.run_without_libraries()"]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in ("libcublasLt", "libcudnn"):
        assert re.search(rf'{name}.*pip install "onnxruntime-ep-spillway\[nvidia\]"', done.stderr)
