"""Draws docs/speed.svg from the table of decoding in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"


def main():
    table = (
        (DOCS / "performance.md").read_text().split("| Decode | Spillway | llama.cpp |")[1].split("\n\n")[0]
    )
    labels, ours, theirs = zip(*re.findall(r"\| (.+?) \| (\d+) \| (\d+) \|", table), strict=True)

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "spillway"})
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    rows = np.arange(len(labels))
    for name, speeds, shift, colour in [
        ("Spillway, H200", ours, -0.2, "#1f6fb2"),
        ("llama.cpp, H200", theirs, 0.2, "#a8a8a8"),
    ]:
        axes.bar_label(
            axes.barh(rows + shift, list(map(int, speeds)), 0.4, label=name, color=colour), padding=3
        )
    axes.set_yticks(rows, labels)
    axes.invert_yaxis()
    axes.set_xlabel("Decoded tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.66))
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
