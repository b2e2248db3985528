"""What flows between layers: a matrix with a row for each token, or some of its columns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Value:
    """`groups` runs of `size` columns, `step` apart, from `first` on. One product often serves several."""

    name: str
    size: int
    first: int = 0
    groups: int = 1
    step: int = 0

    @property
    def width(self) -> int:
        return self.groups * self.size

    @property
    def columns(self) -> list[int]:
        """As the plugin's operators take them, in an attribute."""
        return [self.first, self.groups, self.size, self.step or self.size]

    def part(self, first: int, size: int) -> "Value":
        """The same columns of each group."""
        return Value(
            self.name, size, self.first + first, self.groups, self.step or self.size * (self.groups > 1)
        )

    def split(self, groups: int) -> "Value":
        """Into equal groups, such as heads."""
        assert self.groups == 1
        return Value(self.name, self.size // groups, self.first, groups)
