"""The products that spare a decoder launches: joined matrices with a bias, and narrow float matrices."""

import numpy as np
import pytest

from quantized.test_kernel_choice import VERBOSE, variants
from support import packed
from support.harness import BF16, F16, F32, assert_close
from support.packed_cases import ROUNDING, MatMul, off_grid

pytestmark = pytest.mark.gpu


class Linear(MatMul):
    domain, operator = "ai.spillway", "Linear"

    def __init__(self, formats=("Q8_0",) * 3, dtype=F16, sizes=(50, 7, 20), bias=True):
        super().__init__(formats[0], dtype, n=sum(sizes), k=off_grid(*formats))
        parts = [
            packed.random_packed(self.rng, name, (n, self.k)) for name, n in zip(formats, sizes, strict=True)
        ]
        self.weights = np.concatenate(list(map(packed.decode, parts, formats))).astype(np.float64)
        self.constants = {f"part{index}": part for index, part in enumerate(parts)}
        self.inputs = ["x", "bias" * bias, *self.constants]
        self.constants["bias"] = self.normal(sum(sizes)) * dtype.type(bias)
        del self.attributes["packed_type"]
        self.attributes["packed_types"] = [packed.format_id(name) for name in formats]

    def expected(self, feeds):
        return super().expected(feeds) + self.constants["bias"].astype(np.float64)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("format_name", ["F32", "Q8_0", "Q6_K"])
@pytest.mark.parametrize(("sizes", "bias"), [((77,), True), ((50, 7, 20), True), ((33, 33), False)])
def test_joined_matrices(format_name, dtype, sizes, bias):
    case = Linear([format_name] * len(sizes), dtype, sizes, bias).open("gpu")
    for rows in [1, 3, 8, 9, 131]:
        case.check(case.feeds(rows))


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("sizes", [(50, 7, 20, 3), (4096, 256, 256, 32)])
@pytest.mark.parametrize("formats", [("F32", "Q4_K", "Q4_K", "Q6_K"), ("F32", "Q6_K", "Q4_K", "F32")])
def test_matrices_of_several_formats(formats, sizes, dtype):
    case = Linear(formats, dtype, sizes).open("gpu")
    for rows in [1, 3, 9, 131]:
        case.check(case.feeds(rows))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("sizes", [(50, 7, 20), (4096, 256, 256)])
@pytest.mark.parametrize(
    "formats", [("Q4_K", "Q4_K", "Q6_K"), ("Q6_K", "Q5_K", "Q5_K"), ("Q6_K", "Q4_K", "Q8_0")], ids="-".join
)
def test_the_usual_mixes_share_a_launch_for_one_row(formats, sizes, dtype, capfd):
    case = Linear(formats, dtype, sizes).open("gpu", severity=VERBOSE)
    assert "two_formats" in variants(case, 1, capfd)
    for rows in [1, 2]:
        case.check(case.feeds(rows))


@pytest.mark.parametrize(
    ("name", "cause"), [("part1", "N is 77, but the matrices have 76 rows"), ("bias", "bias must have shape")]
)
def test_a_tensor_that_is_too_short_is_refused(name, cause):
    case = Linear()
    case.constants[name] = case.constants[name][1:]
    with pytest.raises(Exception, match=cause):
        case.open("gpu")


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("format_name", ["F32", "F16", "BF16"])
def test_narrow_matrices_keep_their_weights_exact(format_name, dtype, capfd):
    for n, k in [(1, 32), (32, 2880), (61, 8192), (4, 10240), (3, 16384)]:
        case = MatMul(format_name, dtype, n=n, k=k).open("gpu", severity=VERBOSE)
        assert variants(case, 1, capfd) == {"narrow"}
        for rows in [1, 8]:
            feeds = case.feeds(rows)
            # The most that one rounding can do, and a float32 sum.
            assert_close(case.run(feeds), case.expected(feeds), 2 * 3**0.5 * ROUNDING[dtype] + 2e-6)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("format_name", ["F32", "F16", "BF16"])
def test_wider_float_matrices_take_the_general_kernel(format_name, dtype, capfd):
    case = MatMul(format_name, dtype, n=1203).open("gpu", severity=VERBOSE)
    assert variants(case, 1, capfd) == {"few_rows"}
    for rows in [1, 2, 3, 4, 7, 8]:
        case.check(case.feeds(rows))
