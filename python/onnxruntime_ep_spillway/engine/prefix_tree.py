"""What has been computed for which tokens: a tree with a node for each page.

A path from the root spells a text. Only a leaf can have fewer tokens than a page holds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ..graph.interface import PAGE_TOKENS
from .stores import Block


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass
class Checkpoint:
    """A recurrent state. It cannot be cut back as pages can, so a text resumes only where there is one."""

    block: Block
    replays: int  # how many of the updates that it has recorded still have to be applied
    owner: "Node | None" = None


class Node:
    def __init__(self, parent: "Node | None", tokens: tuple[int, ...] = ()) -> None:
        self.parent, self.tokens = parent, tokens
        self.children: dict[tuple[int, ...], Node] = {}
        self.blocks: list[Block] = []  # one for each pool
        self.checkpoints: dict[int, Checkpoint] = {}  # by how many of this node's tokens they have taken in
        self.users = 0  # sequences whose text passes through it
        self.marked = False  # it is within the window of a place from which texts are likely to go on

    @property
    def intact(self) -> bool:
        return not any(block.lost for block in self.blocks)

    def hold(self, pool: int, block: Block) -> None:
        self.blocks[pool : pool + 1] = [block]
        block.when_lost = self.prune

    def keep(self, offset: int, checkpoint: Checkpoint) -> None:
        """Of two for one place, the new one stays."""
        if old := self.checkpoints.get(offset):
            checkpoint.block.precious |= old.block.precious
            old.block.store.discard(old.block)
        self.checkpoints[offset] = checkpoint
        checkpoint.owner = self
        checkpoint.block.when_lost = partial(self._forget, offset)

    def _forget(self, offset: int) -> None:
        del self.checkpoints[offset]

    def inherit(self, other: "Node") -> None:
        """Takes the checkpoints of a node whose tokens begin this one's."""
        for offset, checkpoint in other.checkpoints.items():
            self.keep(offset, checkpoint)
        other.checkpoints = {}

    def adopt(self, child: "Node") -> None:
        """Leaves that the child begins with are then of no more use."""
        for tokens, other in list(self.children.items()):
            if child.tokens[: len(tokens)] == tokens:
                child.inherit(other)
                other.remove()
        self.children[child.tokens] = child

    def remove(self) -> None:
        """With all that it holds. It must have no children."""
        for block in [*self.blocks, *(each.block for each in self.checkpoints.values())]:
            block.when_lost = None
            block.store.discard(block)
        self.checkpoints = {}
        if self.parent and self.parent.children.get(self.tokens) is self:
            del self.parent.children[self.tokens]

    def prune(self) -> None:
        """Removes the leaves, from this node upwards, that have lost a page."""
        node = self
        while node.parent and not (node.users or node.children or node.intact):
            node.remove()
            node = node.parent

    def descendants(self) -> Iterator["Node"]:
        """Each after its own."""
        order = list(self.children.values())
        for node in order:
            order += node.children.values()
        return reversed(order)


@dataclass(frozen=True)
class Match:
    """How far a text follows the tree."""

    path: list[Node]  # without the root; the last node may share only some of its tokens
    length: int

    def checkpoints(self, tokens: Sequence[int]) -> Iterator[tuple[int, Checkpoint]]:
        """Those that have taken in a beginning of the text, and its length; the longest first."""
        for index in reversed(range(len(self.path))):
            start, parent = index * PAGE_TOKENS, self.path[index].parent
            assert parent
            own = tokens[start : min(start + PAGE_TOKENS, self.length)]
            found = {
                start + offset: checkpoint
                for node in parent.children.values()  # a branch shares the first tokens of its page
                for offset, checkpoint in node.checkpoints.items()
                if offset <= common_length(node.tokens, own)
            }
            yield from sorted(found.items(), reverse=True)


def match(root: Node, tokens: Sequence[int], limit: int) -> Match:
    """Of the first `limit` tokens."""
    path, node = [], root
    for start in range(0, limit, PAGE_TOKENS):
        page = tuple(tokens[start : min(start + PAGE_TOKENS, limit)])
        if len(page) == PAGE_TOKENS and page in node.children:
            node = node.children[page]
            path.append(node)
            continue
        shared = {
            child: common_length(child.tokens, page) for child in node.children.values() if child.intact
        }
        best = max(shared, key=shared.__getitem__, default=None)
        return Match([*path, best], start + shared[best]) if best and shared[best] else Match(path, start)
    return Match(path, limit)
