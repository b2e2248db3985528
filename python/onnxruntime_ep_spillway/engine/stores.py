"""Blocks of device memory, which are pages or recurrent states, and their way to host memory and back."""

import heapq
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..errors import SpillwayError
from .buffers import Buffer, clear, copy

# In calls of `give_back`: how long a block is unused before it leaves memory that is wanted back, if the host
# has room for it, and if it has none.
_IDLE, _LONG_IDLE = 16, 256
_MOST_SPILLED_BYTES = 128 << 20  # in one call, which holds up a step


class Block:
    """It is on the device, on the host, or lost. While it is pinned it stays where it is."""

    def __init__(self, store: "Store") -> None:
        self.store = store
        self.index: int | None = None  # on the device
        self.on_host: NDArray[np.uint8] | None = None
        self.pins, self.unpinned_at = 1, 0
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
    """The blocks of one buffer, [planes, blocks, ...]. A block is a run of bytes in each plane.

    Only the first `backed` blocks have memory, which comes and goes by whole `step`s. Beyond `kept` blocks
    it is taken for pinned ones alone, and given back when they have long been unused.
    """

    def __init__(
        self, buffer: Buffer, planes: int, count: int, host: HostSpace, kept: int | None = None, step: int = 1
    ) -> None:
        """Without `kept`, the buffer has all its memory. With it, the buffer is sparse."""
        self.buffer, self.count, self._planes, self._host = buffer, count, planes, host
        self._pitch = buffer.size // planes
        self._run = self._pitch // (count if kept is None else buffer.shape[1])
        self._kept, self._step, self._clock = count if kept is None else kept, step, 0
        self.backed = count if kept is None else 0
        self._free = list(range(self.backed))  # a heap, so that the last places stay empty longest
        self._placed: dict[int, Block] = {}
        # On the device but not pinned, the longest unused first.
        self._spare: OrderedDict[Block, None] = OrderedDict()
        self._precious: OrderedDict[Block, None] = OrderedDict()

    @property
    def available(self) -> int:
        """How many more blocks could be pinned on the device."""
        return self.ready + self.count - self.backed

    @property
    def ready(self) -> int:
        """How many of those need no more memory."""
        return len(self._free) + len(self._spare) + len(self._precious)

    def prepare(self, count: int) -> None:
        """Makes so many `available` blocks ready, or raises an error that says what memory is lacking."""
        needed = self.backed + count - self.ready
        wanted = max(needed, min(len(self._placed) + count, self._kept))
        try:
            if wanted > self.backed:
                self._resize(self._in_steps(wanted))
        except SpillwayError:
            if needed > self.backed:
                raise

    def give_back(self) -> bool:
        """To be called now and then between runs. Says whether blocks have moved on the device."""
        self._clock += 1
        size = self._planes * self._run
        for _ in range(min(len(self._placed) - self._kept, _MOST_SPILLED_BYTES // size + 1)):
            block = next(iter(self._spare or self._precious), None)
            is_lost = block and block.precious and self._host.used + size > self._host.limit
            if not block or self._clock - block.unpinned_at < (_LONG_IDLE if is_lost else _IDLE):
                break
            self._evict(block)
        target = self._in_steps(max(len(self._placed) + self._step, self._kept))
        if target >= self.backed:
            return False
        for index, block in [each for each in self._placed.items() if each[0] >= target]:
            source = self._address(block)
            del self._placed[index]
            self._place(block)
            copy(
                self.buffer.device, self._address(block), source, self._run, self._planes, (self._pitch,) * 2
            )
        self._resize(target)
        return True

    def close(self) -> None:
        """Frees the memory now. A store and its blocks form cycles, which would wait for the collector."""
        del self.buffer
        for block in self._host.unpinned:
            block.on_host = None

    def _in_steps(self, count: int) -> int:
        return min(-(-count // self._step) * self._step, self.count)

    def _resize(self, count: int) -> None:
        self.buffer.hold(count * self._run)
        self._free = sorted(index for index in self._free if index < count) + list(range(self.backed, count))
        self.backed = count

    def take(self) -> Block:
        """A new pinned block, of unknown contents. This and the next two need one that is `ready`."""
        block = Block(self)
        self._place(block)
        return block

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
            self._place(block)
            self._fill(block, saved, block)

    def unpin(self, block: Block) -> None:
        block.pins -= 1
        block.unpinned_at = self._clock
        if block.pins == 0 and block.index is not None:
            (self._precious if block.precious else self._spare)[block] = None
        elif block.pins == 0 and block.on_host is not None:
            self._host.unpinned[block] = None

    def discard(self, block: Block) -> None:
        """Nobody will use it again."""
        self._unlist(block)
        self._leave_host(block)
        if block.index is not None:
            heapq.heappush(self._free, block.index)
            del self._placed[block.index]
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

    @cached_property
    def _passage(self) -> Buffer | None:
        """Where a GPU gathers a block's runs for the host, and finds them on their way back."""
        device = self.buffer.device
        if device.kind == "cpu" or self._planes == 1:
            return None
        return Buffer(device, (self._planes * self._run,), np.uint8, "moving pages", shared=True)

    def _fill(self, block: Block, saved: NDArray[np.uint8] | None, source: Block) -> None:
        if saved is None:
            address, pitch = self._address(source), self._pitch
        elif self._passage:
            self._passage.view()[:] = saved
            address, pitch = self._passage.address, self._run
        else:
            address, pitch = saved.ctypes.data, self._run
        copy(self.buffer.device, self._address(block), address, self._run, self._planes, (self._pitch, pitch))

    def _place(self, block: Block) -> None:
        while not self._free:
            self._evict(next(iter(self._spare or self._precious)))
        block.index = heapq.heappop(self._free)
        self._placed[block.index] = block

    def _evict(self, block: Block) -> None:
        # Making room may lose a block that this one is of no use without.
        has_room = block.precious and self._host.make_room(self._planes * self._run)
        if not (block.lost or (has_room and self._move_to_host(block))):
            self.lose(block)

    def _move_to_host(self, block: Block) -> bool:
        try:
            saved, passage = np.empty(self._planes * self._run, np.uint8), self._passage
        except (MemoryError, SpillwayError):
            return False
        to = passage.address if passage else saved.ctypes.data
        copy(self.buffer.device, to, self._address(block), self._run, self._planes, (self._run, self._pitch))
        if passage:
            saved[:] = passage.view()
        self.discard(block)
        block.on_host = saved
        self._host.used += saved.nbytes
        self._host.unpinned[block] = None
        return True
