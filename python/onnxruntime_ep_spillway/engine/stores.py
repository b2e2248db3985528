"""Blocks of device memory, which are pages or recurrent states, and their way to host memory and back."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .buffers import Buffer, clear, copy


class Block:
    """It is on the device, on the host, or lost. While it is pinned it stays where it is."""

    def __init__(self, store: "Store", index: int) -> None:
        self.store = store
        self.index: int | None = index  # on the device
        self.on_host: NDArray[np.uint8] | None = None
        self.pins = 1
        self.precious = True  # else it is the first to leave the device, and is not worth host memory
        self.when_lost: Callable[[], None] | None = None  # called if lack of room is the cause

    @property
    def lost(self) -> bool:
        return self.index is None and self.on_host is None


class HostSpace:
    """The host memory that all stores share. What has been unused for longest is lost first."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.unpinned: OrderedDict[Block, None] = OrderedDict()

    def make_room(self, size: int) -> bool:
        while size <= self.limit < self.used + size and self.unpinned:
            block = next(iter(self.unpinned))
            block.store.lose(block)
        return self.used + size <= self.limit


class Store:
    """The blocks of one buffer, [planes, blocks, ...]. A block is a run of bytes in each plane."""

    def __init__(self, buffer: Buffer, planes: int, count: int, host: HostSpace) -> None:
        self.buffer, self.count, self._planes, self._host = buffer, count, planes, host
        self._pitch = buffer.size // planes
        self._run = self._pitch // count
        self._free = list(reversed(range(count)))
        # On the device but not pinned, the longest unused first.
        self._spare: OrderedDict[Block, None] = OrderedDict()
        self._precious: OrderedDict[Block, None] = OrderedDict()

    @property
    def available(self) -> int:
        """How many more blocks could be pinned on the device."""
        return len(self._free) + len(self._spare) + len(self._precious)

    def take(self) -> Block:
        """A new pinned block, of unknown contents. This and the next two need one that is `available`."""
        return Block(self, self._find_place())

    def take_zeros(self) -> Block:
        block = self.take()
        for plane in range(self._planes):
            clear(self.buffer.device, self._address(block) + plane * self._pitch, self._run)
        return block

    def duplicate(self, source: Block) -> Block:
        """`source` must be pinned, and may be on the host."""
        block = self.take()
        self._fill(block, source.on_host, source)
        return block

    def pin(self, block: Block) -> None:
        block.pins += 1
        self._unlist(block)

    def bring_back(self, block: Block) -> None:
        """Makes sure that a pinned block is on the device."""
        if block.index is None:
            saved = block.on_host
            self._leave_host(block)  # first, so that whatever makes way for it finds room there
            block.index = self._find_place()
            self._fill(block, saved, block)

    def unpin(self, block: Block) -> None:
        block.pins -= 1
        if block.pins == 0 and block.index is not None:
            (self._precious if block.precious else self._spare)[block] = None
        elif block.pins == 0 and block.on_host is not None:
            self._host.unpinned[block] = None

    def discard(self, block: Block) -> None:
        """Nobody will use it again."""
        self._unlist(block)
        self._leave_host(block)
        if block.index is not None:
            self._free.append(block.index)
        block.index = None

    def lose(self, block: Block) -> None:
        self.discard(block)
        if block.when_lost:
            block.when_lost()

    def _unlist(self, block: Block) -> None:
        for listed in (self._spare, self._precious, self._host.unpinned):
            listed.pop(block, None)

    def _leave_host(self, block: Block) -> None:
        if block.on_host is not None:
            self._host.used -= block.on_host.nbytes
            block.on_host = None

    def _address(self, block: Block) -> int:
        assert block.index is not None
        return self.buffer.address + block.index * self._run

    def _fill(self, block: Block, saved: NDArray[np.uint8] | None, source: Block) -> None:
        address, pitch = (
            (self._address(source), self._pitch) if saved is None else (saved.ctypes.data, self._run)
        )
        copy(self.buffer.device, self._address(block), address, self._run, self._planes, (self._pitch, pitch))

    def _find_place(self) -> int:
        while not self._free:
            block = next(iter(self._spare or self._precious))
            # Making room may lose a block that this one is of no use without.
            has_room = block.precious and self._host.make_room(self._planes * self._run)
            if not (block.lost or (has_room and self._move_to_host(block))):
                self.lose(block)
        return self._free.pop()

    def _move_to_host(self, block: Block) -> bool:
        try:
            saved = np.empty(self._planes * self._run, np.uint8)
        except MemoryError:
            return False
        copy(
            self.buffer.device,
            saved.ctypes.data,
            self._address(block),
            self._run,
            self._planes,
            (self._run, self._pitch),
        )
        self.discard(block)
        block.on_host = saved
        self._host.used += saved.nbytes
        self._host.unpinned[block] = None
        return True
