"""Remembers the tokens of recent stretches of text, since a conversation comes again with every turn."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

_CAPACITY = 2**23  # characters
_ENTRY = 128  # what keeping a text costs besides its characters


class PieceCache:
    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode, self._lock = encode, threading.Lock()
        self._known: OrderedDict[str, array[int]] = OrderedDict()  # the latest last
        self._size = 0

    def encode(self, text: str) -> Sequence[int]:
        with self._lock:
            if text in self._known:
                self._known.move_to_end(text)
                return self._known[text]
        ids = array("i", self._encode(text))
        with self._lock:
            self._size += (len(text) + _ENTRY) * (text not in self._known)
            self._known[text] = ids
            while self._size > _CAPACITY:
                self._size -= len(self._known.popitem(last=False)[0]) + _ENTRY
        return ids
