"""Finds strings in text that arrives in pieces."""

from collections.abc import Sequence

from ..sources.checks import require

MOST_STOPS, LONGEST_STOP = 256, 4096


def read_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    require(len(stops) <= MOST_STOPS, f"there are {len(stops)} stop strings; the limit is {MOST_STOPS}")
    for each in stops:
        valid = isinstance(each, str) and 0 < len(each) <= LONGEST_STOP
        require(valid, f"a stop string must have 1 to {LONGEST_STOP} characters, but one is {each!r:.80}")
    return stops


class MarkerFinder:
    """Holds back the end of the text while that could be the beginning of a marker."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers, self.held = markers, ""

    def feed(self, piece: str) -> tuple[str, str | None, str]:
        """The text that can be let go, the marker that follows it if one does, and what comes after that.

        The marker that ends first is found, so the result does not depend on how the text is cut.
        """
        text, self.held = self.held + piece, ""
        found = [
            (start + len(marker), start) for marker in self._markers if (start := text.find(marker)) >= 0
        ]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        cut = min((self._unfinished(text, marker) for marker in self._markers), default=len(text))
        self.held = text[cut:]
        return text[:cut], None, ""

    @staticmethod
    def _unfinished(text: str, marker: str) -> int:
        """Where the text's longest ending starts that the marker begins with."""
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        return len(text) if start < 0 else start
