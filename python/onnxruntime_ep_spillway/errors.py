"""The exceptions that this package raises for bad input."""


class SpillwayError(Exception):
    """A model, an option or a request cannot be used. The message names it and the cause."""


class ContextError(SpillwayError):
    """A prompt leaves no room for a reply. One that is far too long is not counted to its end."""

    def __init__(self, tokens: int, context: int, counted_all: bool = True) -> None:
        super().__init__(tokens, context, counted_all)
        self.tokens, self.context, self._counted_all = tokens, context, counted_all

    def __str__(self) -> str:
        return (
            f"the prompt has {self.tokens} tokens{'' if self._counted_all else ' or more'}: "
            f"no room for a reply in the context of {self.context}"
        )
