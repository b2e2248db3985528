"""Writes codebooks.h, the IQ formats' tables of weights, from the `gguf` package. The build runs this."""

import sys
from pathlib import Path

import numpy as np
from gguf import quants


def table(name: str, entries: np.ndarray) -> str:
    """A function that gives the entries, each one integer with a byte for each of its weights."""
    size = entries.shape[-1]
    numbers = entries.astype(np.uint8).view(f"<u{size}").ravel()
    return (
        f"SPILLWAY_SHARED const uint{8 * size}_t* {name}() {{\n"
        f"  static constexpr uint{8 * size}_t kEntries[] = {{{','.join(map(hex, numbers))}}};\n"
        "  return kEntries;\n}\n"
    )


def grid(name: str) -> np.ndarray:
    definition = getattr(quants, name.upper())
    definition.init_grid()
    return np.ascontiguousarray(definition.grid)


def zipped_ranks(entries: np.ndarray) -> np.ndarray:
    """Each weight's rank among the magnitudes. Byte n has that of weight n, under that of weight n + 4."""
    ranks: np.ndarray = np.searchsorted(np.unique(entries), entries)
    return np.ascontiguousarray(ranks[..., :4] | ranks[..., 4:] << 4)


def main() -> None:
    tables = [table(name, grid(name)) for name in ("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")]
    tables += [table(f"{name}_ranks", zipped_ranks(grid(name))) for name in ("iq2_xxs", "iq2_xs", "iq2_s")]
    tables.append(table("iq1", 8 * (grid("iq1_s") + 1)))
    Path(sys.argv[1]).write_text(
        f'#pragma once\n#include "base/common.h"\nnamespace spillway::codebooks {{\n{"".join(tables)}}}\n'
    )


if __name__ == "__main__":
    main()
