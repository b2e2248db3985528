"""Hyper-connections: several residual streams, which a layer reads as one mix and feeds in shares."""

from ..graph.builder import Builder
from ..graph.values import Value
from ..sources.checks import Fields
from .stream import Normalized, Stream


class HyperStream(Stream):
    """A family calls `mix` where it would call `norm`. Each stream begins as the embedding."""

    def __init__(self, g: Builder, keys: Fields) -> None:
        super().__init__(g, keys, streams=keys.count("hyper_connection.count", least=2, most=64))
        self._rank = keys.count("hyper_connection.low_rank")

    def mix(self, block: str, part: str) -> Normalized:
        """For a layer, whose result each stream then takes a share of."""
        g, name = self._g, f"{block}.{part}"
        parts = {f"{part}_down": self._rank, f"{part}_inject": self.streams}
        g.weights.unmerge(block, parts, self.streams * self.width)
        x, mixed = self._read(name)
        self._shares = g.linear(x, f"{name}_inject", self.streams, 1 / self.streams, float_output=1).name
        return mixed

    def _read(self, name: str) -> tuple[Value, Normalized]:
        """The streams' norms, and their mean. A network of low rank gives each element a gate in it."""
        g, x = self._g, self.norm(f"{name}_norm")
        narrow = g.linear(x, f"{name}_down", self._rank, 1 / self.streams, activation="silu")
        gates = g.linear(narrow, f"{name}_up", x.width)
        g.add("ai.spillway::StreamMix", name, [x.name, gates.name], streams=self.streams)
        return x, Normalized(name, self.width, norm=x.name)

    def read_out(self, prediction_block: str = "") -> Value:
        return self._read(f"{prediction_block}.nextn.hc_head" if prediction_block else "output_hc")[1]

    def pass_on(self, last: Value, name: str) -> Value:
        """All the streams, in place of their mix."""
        return self.norm(name)
