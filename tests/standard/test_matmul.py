"""The GPU's dense products, against float64 or ONNX Runtime's CPU provider."""

import numpy as np
import pytest

from support import dense
from support.dense import every_float, on_gpu
from support.harness import F16, F32, assert_close
from support.single_node import HALVES, ROUNDING, normal, wide

pytestmark = pytest.mark.gpu


def check(left, right, dtype):
    a, b = normal(left, dtype, 1), normal(right, dtype, 2)
    assert_close(on_gpu("MatMul", [a, b])[0], wide(a) @ wide(b), ROUNDING[dtype])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rows", [1, 17, 48, 49, 129])
@pytest.mark.parametrize(
    ("depth", "columns"), [(8, 8), (136, 136), (2056, 72), (129, 64), (520, 129), (1031, 3)]
)
def test_tiles_and_splits(dtype, rows, depth, columns):
    check((rows, depth), (depth, columns), dtype)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 40), (40, 24)),
        ((2, 3, 40), (1, 1, 40, 24)),
        ((3, 40), (4, 40, 24)),
        ((2, 1, 50, 600), (3, 600, 9)),
        ((40,), (2, 40, 24)),
        ((2, 3, 40), (40,)),
        ((40,), (40,)),
        ((1, 1200), (1200, 9000)),
        ((1600, 300), (300, 1400)),
        ((70000, 2, 3), (70000, 3, 2)),
        ((3, 0), (0, 8)),
        ((2, 60, 0), (2, 0, 8)),
        ((0, 8), (8, 8)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_shapes(left, right, dtype):
    check(left, right, dtype)


def test_different_inner_dimensions_are_an_error():
    with pytest.raises(Exception, match=r"\[2, 8\] and \[9, 2\] differ"):
        check((2, 8), (9, 2), F16)


def test_use_tf32_decides_the_precision():
    a, b = normal((256, 256), F32, 1), normal((256, 256), F32, 2)
    (fast,) = on_gpu("MatMul", [a, b], options={})
    assert_close(fast, wide(a) @ wide(b), 2 * ROUNDING[F16])
    assert not np.array_equal(fast, on_gpu("MatMul", [a, b])[0])


@every_float
@pytest.mark.parametrize("tune", [0, 1])
@pytest.mark.parametrize("rows", [2, 200])
def test_in_a_cuda_graph_and_with_tuning(dtype, tune, rows):
    case = "MatMul", [normal((3, rows, 128), dtype, 1), normal((3, 128, 64), dtype, 2)]
    config = {"ep.cuda.enable_gemm_auto_tune": tune}
    dense.check(*case, config=config)
    dense.check_replay(*case, config=config)


@every_float
@pytest.mark.parametrize("bias", [None, (), (24,), (1, 24), (9, 1), (9, 24)], ids=str)
@pytest.mark.parametrize(("flip_a", "flip_b", "alpha", "beta"), [(0, 1, 1.0, 1.0), (1, 0, 0.5, -2.0)])
def test_gemm(dtype, bias, flip_a, flip_b, alpha, beta):
    a, b = (
        normal((40, 9) if flip_a else (9, 40), dtype, 1),
        normal((24, 40) if flip_b else (40, 24), dtype, 2),
    )
    inputs = [a, b] + ([] if bias is None else [normal(bias, dtype, 3)])
    dense.check("Gemm", inputs, transA=flip_a, transB=flip_b, alpha=alpha, beta=beta)


def test_gemm_without_depth_is_its_bias():
    bias = normal(8, F32)
    (y,) = on_gpu("Gemm", [np.zeros((3, 0), F32), np.zeros((0, 8), F32), bias])
    np.testing.assert_array_equal(y, np.tile(bias, (3, 1)))


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(dtype, flags):
    names = ["transA", "transB", "transBatchA", "transBatchB"]
    attributes = {name: flags >> bit & 1 for bit, name in enumerate(names)}

    def operand(side, rows, columns):
        x = normal((2, 3, rows, columns), dtype, rows)
        x = x.swapaxes(-1, -2) if attributes[f"trans{side}"] else x
        return np.moveaxis(x, 2, 0).copy() if attributes[f"transBatch{side}"] else x.copy()

    dense.check(
        "com.microsoft::FusedMatMul", [operand("A", 5, 16), operand("B", 16, 7)], alpha=0.25, **attributes
    )


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 9, 3, 8), (2, 7, 3, 8)]),
        ("bhqk,bkhd->bqhd", [(2, 3, 9, 7), (2, 7, 3, 8)]),
        ("ij, jk -> ki", [(60, 5), (5, 6)]),
        ("ij,jk,kl", [(4, 5), (5, 6), (6, 3)]),
        ("...ij,...jk", [(2, 1, 4, 5), (1, 3, 5, 6)]),
        ("ij,ij->ij", [(4, 5), (4, 1)]),
        ("i,j", [(4,), (5,)]),
        ("i,i", [(40,), (40,)]),
        ("abc,cd->d", [(3, 4, 5), (5, 6)]),
        ("iij,jk->ik", [(4, 4, 5), (5, 6)]),
        ("...ii->...i", [(3, 5, 5)]),
        ("ii", [(6, 6)]),
        ("aB", [(3, 4)]),
        ("ijk->ki", [(3, 4, 5)]),
        (",ij", [(), (3, 4)]),
        ("->", [()]),
        ("ij,jk", [(3, 0), (0, 4)]),
    ],
    ids=str,
)
def test_einsum(dtype, equation, shapes):
    inputs = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    expected = np.einsum(equation, *map(wide, inputs))
    assert_close(on_gpu("Einsum", inputs, equation=equation)[0], expected, 3 * ROUNDING[dtype])


def test_einsum_refuses_extents_that_differ():
    with pytest.raises(Exception, match="differs from another of the same label"):
        on_gpu("Einsum", [normal((2, 3), F32), normal((4, 2), F32)], equation="ij,jk")
