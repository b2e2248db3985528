"""How much of a prompt a step takes while other sequences are waiting for their next token."""

_PAUSE_SECONDS = 0.1  # that a reader hardly notices
_LEAST = 32  # tokens


class ChunkSizer:
    """It takes the longest chunk that runs within the pause, or that costs little more than half of it would.

    The second case is that of offload, where any chunk streams nearly all experts.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._seconds: dict[int, float] = {}  # by size

    def size(self) -> int:
        size = min(_LEAST, self._most)
        while size < self._most and size in self._seconds:
            doubled = min(2 * size, self._most)
            if self._seconds.get(doubled, 0) > max(_PAUSE_SECONDS, 1.3 * self._seconds[size]):
                self._seconds[doubled] *= 0.99  # so that one slow run is not held against it for ever
                break
            size = doubled
        return size

    def observe(self, size: int, seconds: float) -> None:
        """Of a step with a whole chunk."""
        self._seconds[size] = (self._seconds.get(size, seconds) + seconds) / 2
