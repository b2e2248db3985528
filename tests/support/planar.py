"""Random weights as QMoE and MatMulNBits store them, with scales apart, and their values."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from support.harness import F32

E2M1, E4M3, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


def pack_bits(codes, bits):
    """Each row becomes a stream, lowest bits first, filled up to a whole byte."""
    planes = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(planes.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def prepack(codes, bits):
    """CUTLASS's steps for sm_80, on codes [..., N, K]."""
    *leading, n, k = codes.shape
    word, bundle = 32 // bits, 16 // bits
    # Columns go to the threads of a Tensor Core in pairs.
    codes = codes.reshape(-1, word // 2, 4, 2).swapaxes(1, 2)
    # Rows take turns, 64 columns at a time.
    codes = codes.reshape(-1, bundle, k // 64, 64).swapaxes(1, 2)
    # A word holds its even codes, then its odd ones.
    codes = codes.reshape(-1, word // 2, 2).swapaxes(1, 2)
    return pack_bits(codes.reshape(*leading, n, k), bits)


@dataclass
class Weights:
    values: np.ndarray  # float64 [..., N, K], with a deviation of about K**-0.5
    codes: np.ndarray
    scales: np.ndarray | None = None
    zeros: np.ndarray | None = None
    global_scale: np.ndarray | None = None


def _repeat(array, times, size, axis=-1):
    return np.repeat(array.astype(np.float64), times, axis).take(range(size), axis)


def integers(rng, shape, dtype, bits=4, block=32, zeros=None, prepacked=False):
    """A `block` of 0 is one scale a row. `zeros` is None, "packed" or "float"."""
    k = shape[-1]
    blocks = -(-k // block) if block else 1
    codes = rng.integers(0, 2**bits, (*shape[:-1], blocks * (block or k)))
    scales = (rng.uniform(0.5, 1.5, (*shape[:-1], blocks)) * (12 / k) ** 0.5 / 2**bits).astype(dtype)
    points = np.full(scales.shape, 2 ** (bits - 1))
    if zeros == "packed":
        points = rng.integers(0, 2**bits, scales.shape)
    elif zeros == "float":
        points = rng.uniform(0, 2**bits, scales.shape).astype(dtype)
    values = (codes[..., :k] - _repeat(points, block or k, k)) * _repeat(scales, block or k, k)
    if not block:
        scales, points = scales[..., 0], points[..., 0]
    stored_points = pack_bits(points, bits) if zeros == "packed" else points if zeros else None
    return Weights(values, (prepack if prepacked else pack_bits)(codes, bits), scales, stored_points)


def _with_global_scale(rng, values, codes, scales):
    factor = rng.uniform(0.5, 1.5, len(values)) / (values.std() * values.shape[-1] ** 0.5)
    factor = factor.astype(F32)
    return Weights(values * factor[:, None, None], codes, scales, global_scale=factor)


def fp4(rng, shape, block, by_rows):
    """MXFP4 with a `block` of 32, NVFP4 with 16. Either layout declares the shape [E, K, N / 2]."""
    experts, n, k = shape
    codes = rng.integers(0, 16, shape, np.uint8)
    scales = (2 ** rng.uniform(-8, -4, (experts, n, k // block))).astype(E8M0 if block == 32 else E4M3)
    values = codes.view(E2M1).astype(np.float64) * _repeat(scales, block, k)
    stored = pack_bits(codes if by_rows else codes.swapaxes(1, 2), 4).reshape(experts, k, n // 2)
    return _with_global_scale(rng, values, stored, scales)


def fp8(rng, shape, scale_type, block):
    """A `block` of 0 is one scale an expert."""
    experts, n, k = shape
    codes = (rng.standard_normal(shape) * 2 ** rng.uniform(-8, 6, shape)).clip(-448, 448).astype(E4M3)
    values = codes.astype(np.float64)
    if not block:
        return _with_global_scale(rng, values, codes, None)
    scales = rng.uniform(0.5, 1.5, (experts, -(-n // block), -(-k // block))) / (values.std() * k**0.5)
    scales = scales.astype(scale_type)
    return Weights(values * _repeat(_repeat(scales, block, k), block, n, axis=1), codes, scales)
