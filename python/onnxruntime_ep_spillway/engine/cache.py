"""Gives each sequence its pages and its slot of recurrent state, and keeps them for later texts."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import SpillwayError
from ..graph.interface import PAGE_TOKENS, PagePool
from ..provider import Device
from .batch import Piece, Place
from .buffers import Budget, Buffer
from .prefix_tree import Checkpoint, Match, Node, match
from .sizes import Sizes, growth_step, pages_in
from .stores import Block, HostSpace, Store

_LEAST_GAIN = 16  # tokens that a checkpoint at a fork must save, to be worth ending a run for
_RUNS_BETWEEN_RETURNS = 16


@dataclass(eq=False)
class PagedPlace(Place):
    path: list[Node] = field(default_factory=list)  # from the root through its whole pages
    tail: Node = field(default_factory=lambda: Node(None))  # its next page, which is not in the tree yet
    # For each pool, the pages that it has pinned, by their place in the text.
    pages: list[dict[int, Block]] = field(default_factory=list)
    page_count: int = 0  # where those end
    version: int = 0  # counts their changes
    slot: Block | None = None
    replays: int = 0  # as in Checkpoint
    last_checkpoint: int = 0

    def latest(self, count: int) -> tuple[int, ...]:
        """The last tokens that it has taken in, of which up to a page may be asked for."""
        return (self.path[-1].tokens[-count:] + self.tail.tokens[-count:])[-count:]


def _first_page(pool: PagePool, length: int) -> int:
    """The first that the token after `length` sees."""
    return max(length + 1 - pool.window, 0) // PAGE_TOKENS if pool.window else 0


class Cache:
    """batch.Backend describes its methods.

    Texts that begin alike share whole pages, and copy the last one.
    """

    def __init__(self, device: Device, sizes: Sizes, budget: Budget) -> None:
        self.pools, self.host, self._root = sizes.pools, HostSpace(sizes.host_bytes), Node(None)
        self.shortage: Exception | None = None
        self.moves = self._runs = 0  # the first counts the times that pages have changed their places
        self.stores = []
        for pool, count in zip(sizes.pools, sizes.pages, strict=True):
            step, padded = growth_step(pool, count)
            shape = pool.shape(padded if sizes.first_pages < count else count)
            buffer = Buffer(device, shape, pool.dtype, "the KV cache", budget, sparse=True)
            self.stores.append(Store(buffer, pool.planes, count, self.host, sizes.kept_pages, step))
            self.stores[-1].prepare(min(count, sizes.first_pages))
        self.recurrent = sizes.recurrent
        self.states: Store | None = None
        if sizes.slots:
            buffer = Buffer(
                device, (sizes.slots, sizes.state_floats), np.float32, "the recurrent states", budget
            )
            self.states = Store(buffer, 1, sizes.slots, self.host)
        for store in filter(None, [*self.stores, self.states]):
            weakref.finalize(self, store.close).atexit = False
        # So far apart, checkpoints take as much memory as the pages between them.
        page_bytes = sum(pool.page_bytes for pool in sizes.pools)
        self._interval = min(max(4 * sizes.state_floats // page_bytes, 4), 64) * PAGE_TOKENS

    def give_back(self) -> None:
        """Before each run. Memory that long texts have taken goes back once they are unused."""
        self._runs += 1
        if self._runs % _RUNS_BETWEEN_RETURNS == 0:
            self.moves += sum(store.give_back() for store in self.stores)

    def _prepare(self, store: Store, count: int) -> bool:
        try:
            store.prepare(count)
        except SpillwayError as error:
            self.shortage = error
        return store.ready >= count

    def pages_for(self, place: PagedPlace, length: int) -> int:
        return max(pages_in(length) - place.page_count, 0)

    def open(self, tokens: Sequence[int], limit: int, promised: int) -> PagedPlace | None:
        found = match(self._root, tokens, limit)
        length, checkpoint = next(
            (each for each in self._resumable(found, tokens) if self._is_held(found, each[0])), (0, None)
        )
        nodes = found.path[: pages_in(length)]
        if not self._has_room(nodes, length, pages_in(len(tokens)), promised):
            return None

        place = PagedPlace(
            length,
            path=[self._root, *nodes[: length // PAGE_TOKENS]],
            page_count=len(nodes),
            last_checkpoint=length,
        )
        place.tail = Node(place.path[-1], tuple(tokens[length - length % PAGE_TOKENS : length]))
        if found.length >= length + _LEAST_GAIN:
            place.marks.add(found.length)
        self._resume(place, nodes, checkpoint)
        return place

    def _resumable(self, found: Match, tokens: Sequence[int]) -> Iterator[tuple[int, Checkpoint | None]]:
        if self.recurrent:
            return found.checkpoints(tokens)
        whole_pages = range((found.length - 1) // PAGE_TOKENS * PAGE_TOKENS, 0, -PAGE_TOKENS)
        return ((length, None) for length in (found.length, *whole_pages))

    def _needed(self, nodes: Sequence[Node], length: int, pool: int) -> dict[int, Block]:
        return {
            page: nodes[page].blocks[pool]
            for page in range(_first_page(self.pools[pool], length), pages_in(length))
        }

    def _is_held(self, found: Match, length: int) -> bool:
        """Whether every page that a text of this length needs still exists. Later ones are lost first."""
        return not any(
            found.path[page].blocks[index].lost
            for index, pool in enumerate(self.pools)
            for page in reversed(range(_first_page(pool, length), pages_in(length)))
        )

    def _has_room(self, nodes: Sequence[Node], length: int, pages: int, promised: int) -> bool:
        """A text that stops within a page needs that page twice, while it is copied."""
        for index, (pool, store) in enumerate(zip(self.pools, self.stores, strict=True)):
            known = sum(block.pins == 0 for block in self._needed(nodes, length, index).values())
            new = pages - length // PAGE_TOKENS
            if store.available < known + (1 if pool.window else new + promised):
                return False
            if not self._prepare(store, known + 1):
                return False
        return True

    def _resume(self, place: PagedPlace, nodes: Sequence[Node], checkpoint: Checkpoint | None) -> None:
        """All that it needs is pinned first, so that bringing one block to the device cannot lose another."""
        place.pages = [self._needed(nodes, place.length, index) for index in range(len(self.pools))]
        # The checkpoint may belong to a branch, which the loss of its own page would remove.
        borrowed = [checkpoint.owner] if checkpoint and checkpoint.owner else []
        for node in (*nodes, *borrowed):
            node.users += 1
        for block in (block for pages in place.pages for block in pages.values()):
            block.store.pin(block)
        if self.states and checkpoint:
            self.states.pin(checkpoint.block)
            place.slot, place.replays = self.states.duplicate(checkpoint.block), checkpoint.replays
            self.states.unpin(checkpoint.block)
        elif self.states:
            place.slot = self.states.take_zeros()

        last = place.length // PAGE_TOKENS
        for store, pages in zip(self.stores, place.pages, strict=True):
            for page, block in pages.items():
                if page < last:
                    store.bring_back(block)
                else:
                    pages[page] = store.duplicate(block)
                    store.unpin(block)
        for node in (*borrowed, *nodes[last:]):
            node.users -= 1
            node.prune()

    def reserve(self, place: PagedPlace, count: int) -> int:
        missing = pages_in(place.length + count) - place.page_count
        if missing <= 0:
            return count
        for store in self.stores:
            self._prepare(store, min(missing, store.available))
        for _ in range(min(missing, *(store.ready for store in self.stores))):
            for store, pages in zip(self.stores, place.pages, strict=True):
                pages[place.page_count] = store.take()
            place.page_count += 1
            place.version += 1
        return min(count, place.page_count * PAGE_TOKENS - place.length)

    def commit(self, piece: Piece, count: int) -> None:
        place: PagedPlace = piece.place
        place.replays = count if piece.tentative else 0
        done = 0
        while done < count:
            more = min(PAGE_TOKENS - len(place.tail.tokens), count - done)
            place.tail.tokens += tuple(piece.tokens[done : done + more])
            place.length += more
            done += more
            if len(place.tail.tokens) == PAGE_TOKENS:
                self._finish_page(place)
        for pool, pages in zip(self.pools, place.pages, strict=True):
            if pool.window:
                self._leave_behind(place, pool, pages)
        due = place.length in place.marks or place.length >= place.last_checkpoint + self._interval
        if self.recurrent and self.states and place.slot and due and place.length > place.last_checkpoint:
            self._keep_state(place, self.states.duplicate(place.slot))

    def _finish_page(self, place: PagedPlace) -> None:
        """The tail joins the tree. If another text has put the same page there, that one is used."""
        tail, parent, page = place.tail, place.path[-1], len(place.path) - 1
        node = parent.children.get(tail.tokens, tail)
        for index, pages in enumerate(place.pages):
            if node is tail or node.blocks[index].index is None:
                for old in node.blocks[index : index + 1]:
                    old.store.discard(old)
                node.hold(index, pages[page])
            else:
                self.stores[index].discard(pages[page])
                pages[page] = node.blocks[index]
                self.stores[index].pin(pages[page])
                place.version += 1
        parent.adopt(tail) if node is tail else node.inherit(tail)
        node.users += 1
        place.path.append(node)
        place.tail = Node(node)

    def _leave_behind(self, place: PagedPlace, pool: PagePool, pages: dict[int, Block]) -> None:
        """Pages that have left the window are only worth host memory if a mark needs them."""
        first = _first_page(pool, place.length)
        while pages and (page := next(iter(pages))) < first:
            block = pages.pop(page)
            node = place.path[page + 1]
            node.marked |= any(_first_page(pool, mark) <= page < pages_in(mark) for mark in place.marks)
            block.precious = node.marked
            block.store.unpin(block)

    def _keep_state(self, place: PagedPlace, block: Block) -> None:
        node = place.tail if place.tail.tokens else place.path[-1]
        node.keep(len(node.tokens), Checkpoint(block, place.replays))
        block.store.unpin(block)
        place.last_checkpoint = place.length

    def close(self, place: PagedPlace, precious: bool = True, damaged: bool = False) -> None:
        if self.recurrent and place.slot and place.length and not damaged:
            place.slot.precious = precious
            self._keep_state(place, place.slot)
        elif place.slot:
            place.slot.store.discard(place.slot)

        # From the end, so that a page is never lost before those that follow it.
        tail, whole = place.tail, len(place.path) - 1
        keeps_tail = self._attach_tail(place)
        for page in reversed(range(place.page_count)):
            for index, pages in enumerate(place.pages):
                if not (block := pages.get(page)):
                    continue
                if page < whole or (page == whole and keeps_tail):
                    (place.path[page + 1] if page < whole else tail).marked = block.precious = True
                    self.stores[index].unpin(block)
                else:
                    self.stores[index].discard(block)
        for node in place.path[1:]:
            node.users -= 1
        place.path[-1].prune()

    def _attach_tail(self, place: PagedPlace) -> bool:
        """Unless it is empty, or the tree has a page that begins with it."""
        tail, parent = place.tail, place.path[-1]
        if not tail.tokens:
            return False
        for other in parent.children.values():
            if other.intact and other.tokens[: len(tail.tokens)] == tail.tokens:
                other.inherit(tail)
                return False
        for index, pages in enumerate(place.pages):
            tail.hold(index, pages[len(place.path) - 1])
        parent.adopt(tail)
        return True

    def forget(self) -> None:
        for node in self._root.descendants():
            node.remove()
