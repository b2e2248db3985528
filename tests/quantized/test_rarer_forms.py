"""MatMulNBits with g_idx or prepacked for sm_90, and experts with the sparse mixer or FP8 activations."""

import numpy as np
import pytest

from quantized.test_planar_operators import runtime_output
from support import packed
from support.harness import DEVICES, F16, F32, assert_close, open_session
from support.planar_cases import FloatMoE, NBits, QMoE
from support.runtime_models import since


def with_groups(case, groups):
    case.constants["g_idx"], case.inputs[4] = np.int32(groups), "g_idx"
    del case.attributes["accuracy_level"]
    return case


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shuffled", [True, False])
def test_g_idx_gives_what_the_runtime_does(device, shuffled, rng):
    """Without zero points, which the runtime's CPU kernel ignores once it is given g_idx."""
    groups = np.arange(352) // 32
    case = with_groups(NBits(F32, bias=True), rng.permutation(groups) if shuffled else groups)
    case.open(device)
    for rows in (1, 40, 3):
        feeds = case.feeds(rows)
        assert_close(case.run(feeds), runtime_output(case.model(), feeds), 1e-5 if device == "cpu" else 1e-3)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("device", DEVICES)
def test_g_idx_with_zero_points_and_a_ragged_end(device, bits, rng):
    case = NBits(F16, k=300, bits=bits, zeros="packed")
    order, codes = rng.permutation(300), case.constants["codes"]
    fields = np.unpackbits(codes.reshape(76, -1), axis=1, bitorder="little").reshape(76, -1, bits)
    fields[:, :300] = fields[:, order]
    case.constants["codes"] = np.packbits(fields.reshape(76, -1), axis=1, bitorder="little").reshape(
        codes.shape
    )
    case.weights = case.weights[:, order]
    with_groups(case, order // 32).open(device).check(case.feeds(5))


@pytest.mark.parametrize(
    ("groups", "cause"),
    [([0] * 352, "fallback"), (np.arange(352) // 32 + 1, "names block 11, which does not")],
)
def test_uneven_groups_are_declined_and_missing_ones_refused(groups, cause):
    with pytest.raises(Exception, match=cause):
        open_session(with_groups(NBits(F32), groups).model(), "cpu")


@since(30)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("device", DEVICES)
def test_weights_that_the_runtime_prepacks_for_sm_90(device, bits):
    quantizer = pytest.importorskip("onnxruntime.quantization.cuda_quantizer")
    case = NBits(F16, n=64, k=256, bits=bits, block=64)
    codes = case.constants["codes"]
    prepacked = quantizer._pack_weights_for_cuda_mixed_gemm(codes, 64, 256, bits, force_arch=90)
    case.constants["codes"] = prepacked.view(np.uint8).reshape(codes.shape)
    case.attributes["weight_prepacked"] = 2
    case.open(device)
    for rows in (1, 40):
        case.check(case.feeds(rows))


@pytest.mark.parametrize("operator", [FloatMoE, QMoE])
@pytest.mark.parametrize("device", DEVICES)
def test_the_sparse_mixer_is_that_of_transformers(device, operator, monkeypatch):
    import torch
    from transformers.models.phimoe.modeling_phimoe import sparsemixer

    def route(scores, *_):
        weights, chosen = sparsemixer(torch.tensor(scores.astype(np.float64)), 0.01, False)
        assert 0 < (weights < 0.9).float().mean() < 1
        return chosen.numpy(), weights.numpy()

    monkeypatch.setattr(packed, "route", route)
    case = operator(F32, experts=40, width=64, use_sparse_mixer=1).open(device)
    for rows in (8, 70):
        feeds = case.feeds(rows)
        case.check(feeds | {"scores": feeds["scores"] + np.float32(9)})


@since(30)
@pytest.mark.parametrize("device", DEVICES)
def test_fp8_activations_are_not_rounded(device, capfd):
    case = QMoE(quant_type="fp4", prepacked=-1)
    case.attributes["quant_type"] = "wfp4afp8"
    case.constants |= {"first": np.float32([0.5]), "second": np.full(5, 2, F32)}
    case.inputs += ["first", "second"]
    case.open(device).check(case.feeds(3))
    assert "their scales have no effect" in capfd.readouterr().err
