"""The one exception that this package raises for bad input."""


class SpillwayError(Exception):
    """A model, an option or a request cannot be used. The message names it and the cause."""
