"""Sums over sliding windows of a signal, times one filter, as in a convolution along one axis.

Their terms are never stored, nor is a lone signal with its padding: `np.correlate` takes a piece of it at a time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_worker.backends.numpy.pieces import InPieces, Pieces

_LEAST_ROW_TERMS = 2**12  # a shorter row is not worth a call of its own
_PIECE_TERMS = 2**23
_PIECE_SUMS = 2**16  # NumPy copies a signal that is read-only, and a copy of this length stays in the cache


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


def padded_signal(nodes: Sequence[Node], index: int) -> int | None:
    """The write that pads a correlation's signal with one number, if that signal is one row."""
    windows = nodes[nodes[nodes[index].operands[0]].operands[0]]
    if (padded := nodes[windows.operands[0]]).op != "assign":
        return None
    blank = nodes[padded.operands[0]]
    is_blank = blank.op == "view" and nodes[blank.operands[0]].op == "scalar"
    is_one_row = set(windows.spec.shape[:-2] + padded.attrs.shape[:-1]) <= {1} and padded.attrs.strides[-1:] == (1,)
    return windows.operands[0] if is_blank and is_one_row else None


class Correlation(InPieces):
    """A function of windows (..., positions, taps) and a filter (..., 1, taps), whose leading axes broadcast.

    If it `pads`, the operands of `padded_signal` stand in place of the windows.
    """

    def __init__(self, nodes: Sequence[Node], index: int, pads: bool) -> None:
        windows = nodes[nodes[nodes[index].operands[0]].operands[0]]
        self._result, self._length = nodes[index].spec, windows.spec.shape[-1]
        self._before = nodes[windows.operands[0]].attrs.offset - windows.attrs.offset if pads else None

    def pieces(self, *operands: Array, out: Array | None = None) -> Pieces:
        (dtype, (*rows, count)), length = self._result, self._length
        if out is None and self._is_one_call(operands):
            return self._at_once(operands).reshape(self._result.shape)
        result = np.empty(self._result.shape, dtype) if out is None else out
        filters = np.broadcast_to(operands[-1], (*rows, 1, length))
        step = max(1, min(_PIECE_SUMS, _PIECE_TERMS // length))
        for row in np.ndindex(*rows):
            part, sums = self._signal(operands, row), result[row]
            taps = np.conj(filters[row][0])  # which NumPy conjugates again
            for at in range(0, count, step):
                sums[at : at + step] = np.correlate(part(at, min(at + step, count) + length - 1), taps)
                yield
        return result

    def _is_one_call(self, operands: Sequence[Array]) -> bool:
        """Is it quick, of one padded signal by one filter, with each window on some of the signal?"""
        count, length = self._result.size, self._length
        if self._before is None or operands[-1].size != length or count * length > _PIECE_TERMS:
            return False
        return 0 <= self._before < length <= operands[1].size and length <= count <= operands[1].size + self._before

    def _at_once(self, operands: Sequence[Array]) -> Array:
        """With few taps, a copy of the signal or of the sums would take half as long again."""
        assert self._before is not None
        signal, taps = operands[1].reshape(-1), np.conj(operands[-1].reshape(-1))
        count, reach, part = self._result.size, self._length - 1, self._signal(operands, ())
        # NumPy asks for memory that it may write to, and never does.
        interface = signal.__array_interface__ | {"data": (signal.ctypes.data, False)}
        writeable = np.asarray(SimpleNamespace(__array_interface__=interface, base=signal))
        sums: Array = np.correlate(writeable, taps, "full")[reach - self._before :][:count]
        # These see the padding.
        for start, stop in ((0, self._before), (len(signal) + self._before - reach, count)):
            if start < stop:
                sums[start:stop] = np.correlate(part(start, stop + reach), taps)
        return sums

    def _signal(self, operands: Sequence[Array], row: tuple[int, ...]) -> Callable[[int, int], Array]:
        """Gives a row's elements from one position to another."""
        if self._before is not None:
            return partial(_with_padding, operands[1].reshape(-1), operands[0].flat[0], self._before)
        windows = np.broadcast_to(operands[0], (*self._result.shape, self._length))[row]
        if windows.strides[0] == windows.strides[1]:
            signal = np.lib.stride_tricks.as_strided(windows, (sum(windows.shape) - 1,), windows.strides[1:])
        else:  # an axis of one element has any stride, and windows that were stored no longer overlap
            signal = np.concatenate((windows[:-1, 0], windows[-1]))
        return lambda start, stop: signal[start:stop]


def _with_padding(signal: Array, fill: Any, before: int, start: int, stop: int) -> Array:
    inside = signal[max(0, start - before) : max(0, stop - before)]
    if len(inside) == stop - start:
        return inside
    piece = np.full(stop - start, fill, signal.dtype)
    piece[max(0, before - start) :][: len(inside)] = inside
    return piece
