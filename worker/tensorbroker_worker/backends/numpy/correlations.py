"""Sums over sliding windows of a signal, times one filter, as in a convolution along one axis.

Their terms are never stored: `np.correlate` takes each row of the signal as it is.
"""

from collections.abc import Sequence

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_worker.backends.numpy.pieces import InPieces, Pieces

_LEAST_ROW_TERMS = 2**12  # a shorter row is not worth a call of its own
_PIECE_TERMS = 2**23


def is_correlation(nodes: Sequence[Node], index: int) -> bool:
    """Of a node whose operand is a product."""
    node = nodes[index]
    if node.op != "reduce" or node.attrs.kind != "sum" or node.spec.dtype in ("bool", "float16"):
        return False
    terms = nodes[node.operands[0]]
    windows, taps = (nodes[operand] for operand in terms.operands)
    shape = terms.spec.shape
    return (
        node.attrs.axes == (len(shape) - 1,)
        and (windows.op, windows.spec.shape[-2:]) == ("view", shape[-2:])
        and windows.attrs.strides[-2:] == (1, 1)
        and taps.spec.shape[-2:] in ((1, shape[-1]), shape[-1:])
        and shape[-2] * shape[-1] >= _LEAST_ROW_TERMS
    )


class Correlation(InPieces):
    """A function of windows (..., positions, taps) and a filter (..., 1, taps), whose leading axes broadcast."""

    def __init__(self, result: Spec) -> None:
        self._result = result

    def pieces(self, *operands: Array, out: Array | None = None) -> Pieces:
        (dtype, (*rows, count)), length = self._result, operands[0].shape[-1]
        windows, filters = (np.broadcast_to(x, (*rows, count, length)) for x in operands)
        result, step = out, max(1, _PIECE_TERMS // length)
        for row in np.ndindex(*rows):
            signal = np.lib.stride_tricks.as_strided(windows[row][0], (count + length - 1,), windows.strides[-1:])
            taps = filters[row][0].conj()  # which NumPy conjugates again
            for at in range(0, count, step):
                piece = np.correlate(signal[at : at + step + length - 1], taps)
                if result is None and piece.size == self._result.size:
                    return piece.reshape(self._result.shape)
                result = np.empty(self._result.shape, dtype) if result is None else result
                result[row][at : at + step] = piece
                yield
        return np.empty(self._result.shape, dtype) if result is None else result
