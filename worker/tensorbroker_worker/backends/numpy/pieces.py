"""Functions whose work can pause, so that others' work runs in between."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from time import perf_counter

from tensorbroker_protocol.ops.dtypes import Array

Pieces = Generator[None, None, Array]


class InPieces(ABC):
    @abstractmethod
    def pieces(self, *operands: Array, out: Array | None = None) -> Pieces:
        """Yields after each piece, and returns the result."""

    def __call__(self, *operands: Array, out: Array | None = None) -> Array:
        result = advance(self.pieces(*operands, out=out), float("inf"))
        assert result is not None
        return result


def advance(pieces: Pieces, seconds: float) -> Array | None:
    """Go on for about this long. None if that has not been enough."""
    end = perf_counter() + seconds
    try:
        next(pieces)
        while perf_counter() < end:
            next(pieces)
    except StopIteration as stop:
        result: Array = stop.value
        return result
    return None
