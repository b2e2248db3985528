"""Draws a profile as one SVG: expert use by layer, and hit rate against budget."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from numpy.typing import NDArray

_TOP, _HEIGHT = 84, 340  # of both plots
_MAP_LEFT, _MAP_WIDTH = 60, 440
_CHART_LEFT, _CHART_WIDTH = 590, 380
_SHADES = 16
_INK, _GRID, _DARKEST = "#222", "#ddd", np.array([8, 48, 107])
_LINES = (("#0072b2", "none"), ("#009e73", "2 4"), ("#d55e00", "8 4"))  # colour and dashes


def _add(svg: Element, tag: str, text: str | None = None, **attributes: float | str) -> None:
    values = {key.replace("_", "-"): v if isinstance(v, str) else f"{v:.6g}" for key, v in attributes.items()}
    SubElement(svg, tag, values).text = text


def _label(svg: Element, x: float, y: float, text: str, anchor: str = "middle", **more: float | str) -> None:
    _add(svg, "text", text, x=x, y=y, text_anchor=anchor, **more)


def _frame(svg: Element, left: int, width: int, title: str, across: str, down: str) -> None:
    _add(svg, "rect", x=left, y=_TOP, width=width, height=_HEIGHT, fill="none", stroke=_INK)
    _label(svg, left, _TOP - 14, title, "start", font_size=14, font_weight="bold")
    _label(svg, left + width / 2, _TOP + _HEIGHT + 38, across)
    _label(svg, -_TOP - _HEIGHT / 2, left - 42, down, transform="rotate(-90)")


def _colour(shade: int) -> str:
    return "#" + bytes((255 + (_DARKEST - 255) * shade / _SHADES).astype(np.uint8)).hex()


def _use_map(svg: Element, shares: NDArray[np.floating]) -> None:
    layers, experts = shares.shape
    wide, high, bottom = _MAP_WIDTH / experts, _HEIGHT / layers, _TOP + _HEIGHT
    # The square root tells rare experts apart. A sorted row is a few runs of one shade.
    shades = np.ceil(np.sqrt(np.sort(shares)[:, ::-1] / shares.max()) * _SHADES).astype(int)
    for layer, row in enumerate(shades):
        for shade, first, count in zip(*np.unique(row, return_index=True, return_counts=True), strict=True):
            place = {"x": _MAP_LEFT + first * wide, "y": _TOP + layer * high, "width": count * wide}
            _add(svg, "rect", None, height=high, fill=_colour(shade), shape_rendering="crispEdges", **place)
    for layer in range(0, layers, -(-layers // 12)):
        _label(svg, _MAP_LEFT - 6, _TOP + (layer + 0.5) * high + 4, str(layer), "end")
    for rank in sorted({1, *(max(1, experts * quarter // 4) for quarter in range(1, 5))}):
        _label(svg, _MAP_LEFT + (rank - 0.5) * wide, bottom + 17, str(rank))
    _frame(svg, _MAP_LEFT, _MAP_WIDTH, "Expert use by layer", "experts, most used first", "layer")

    _label(svg, _MAP_LEFT, bottom + 67, "chosen by this share of tokens", "start")
    left, step = _MAP_LEFT + 220, 12
    for shade in range(_SHADES + 1):
        x = left + shade * step
        _add(svg, "rect", x=x, y=bottom + 56, width=step, height=14, fill=_colour(shade), stroke=_GRID)
        if shade % (_SHADES // 4) == 0:
            _label(svg, x + step / 2, bottom + 85, f"{(shade / _SHADES) ** 2 * shares.max():.0%}")


def _hit_chart(svg: Element, curves: Mapping[str, Mapping[int, float]]) -> None:
    def at(percent: float, rate: float) -> tuple[float, float]:
        return _CHART_LEFT + _CHART_WIDTH * percent / 100, _TOP + _HEIGHT * (1 - rate)

    def line(points: list[tuple[float, float]], colour: str, dashes: str = "none", width: int = 1) -> None:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        _add(
            svg,
            "polyline",
            points=path,
            fill="none",
            stroke=colour,
            stroke_dasharray=dashes,
            stroke_width=width,
        )

    for percent in range(0, 101, 25):
        x, y = at(percent, percent / 100)
        line([at(percent, 0), at(percent, 1)], _GRID)
        line([at(0, percent / 100), at(100, percent / 100)], _GRID)
        _label(svg, x, _TOP + _HEIGHT + 17, f"{percent}%")
        _label(svg, _CHART_LEFT - 6, y + 4, f"{percent}%", "end")
    drawn = {**curves, "experts chosen at random": {100: 1.0}}
    for index, (name, style) in enumerate(zip(drawn, (*_LINES, ("#999", "none")), strict=True)):
        line([at(0, 0), *(at(*point) for point in drawn[name].items())], *style, 2)
        x, y = at(42, 0.22 - 0.055 * index)
        line([(x, y), (x + 28, y)], *style, 2)
        _label(svg, x + 36, y + 4, name, "start")
    _frame(svg, _CHART_LEFT, _CHART_WIDTH, "Hit rate against budget", "experts on the GPU", "hit rate")
    _label(
        svg,
        _CHART_LEFT,
        _TOP + _HEIGHT + 67,
        "Simulated on the text that the profile was made from.",
        "start",
    )


def draw(title: str, shares: NDArray[np.floating], curves: Mapping[str, Mapping[int, float]]) -> bytes:
    """`shares` [layers, experts] is of the tokens. Three `curves` map the resident percent to a hit rate."""
    size = {"width": "1000", "height": "530", "viewBox": "0 0 1000 530"}
    style = {"font-family": "sans-serif", "font-size": "12", "fill": _INK}
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg"} | size | style)
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _label(svg, _MAP_LEFT, 34, "".join(filter(str.isprintable, title)), "start", font_size=17)
    _use_map(svg, shares)
    _hit_chart(svg, curves)
    image: bytes = tostring(svg, "utf-8")
    return image
