"""Einstein summation, as a chain of matrix products in the order that NumPy would choose."""

import string
from math import prod
from typing import Any

import numpy as np

from tensorbroker._graph import dtypes
from tensorbroker._tensor.storage import dtype_of, view_of, viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.linear_algebra import matmul
from tensorbroker.array_api.manipulation import reshape
from tensorbroker.array_api.statistical import sum
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import present

_Term = tuple[str, Tensor]  # a letter for each axis, none of them twice


def einsum(subscripts: str, /, *operands: Any, optimize: Any = True) -> Tensor:
    """As numpy.einsum, with subscripts as a text. The order is always optimised."""
    if not isinstance(subscripts, str):
        raise TypeError(f'einsum takes subscripts like "ij,jk->ik", not {type(subscripts).__name__}')
    tensors = arguments.tensors(operands)
    inputs, output = _parse(subscripts, [x.ndim for x in tensors])
    stand_ins = [np.broadcast_to(False, tuple(map(present, x.shape))) for x in tensors]
    path = np.einsum_path(f"{','.join(inputs)}->{output}", *stand_ins, optimize=("greedy", 2**62))[0][1:]
    sizes = {letter: size for own, x in zip(inputs, tensors) for letter, size in zip(own, x.shape) if size != 1}
    # NumPy has checked this of the present sizes only.
    if any(size not in (1, sizes.get(n)) for own, x in zip(inputs, tensors) for n, size in zip(own, x.shape)):
        raise ValueError(f"the operands of {subscripts!r} differ in the size of an axis")
    dtype = dtypes.promote(*map(dtype_of, tensors))
    terms = [_distinct(own, x.astype(dtype, copy=False)) for own, x in zip(inputs, tensors)]
    for step in path:
        chosen = [terms.pop(position) for position in sorted(step, reverse=True)]
        while len(chosen) > 1:
            pair = chosen.pop(), chosen.pop()
            chosen.append(_product(*pair, output + "".join(own for own, _ in terms + chosen), sizes))
        terms += chosen
    result = _arranged(_summed(terms[0], output), [[letter] for letter in output], sizes)
    return result.copy()


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """With unused letters in place of each ellipsis, and the output spelled out."""
    text, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = text.split(",")
    if len(inputs) != len(ranks):
        raise ValueError(f"{subscripts!r} has {len(inputs)} operands, and {len(ranks)} were given")
    hidden = [rank - len(own) + 3 if "..." in own else 0 for own, rank in zip(inputs, ranks)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in text if letter.isalpha() and text.count(letter) == 1))
    if spare and "..." not in output:
        raise ValueError(f"the output of {subscripts!r} needs an ellipsis too")
    spelled = [own.replace("...", spare[len(spare) - count :]) for own, count in zip(inputs, hidden)]
    return spelled, output.replace("...", spare)


def _distinct(letters: str, x: Tensor) -> _Term:
    """Take the diagonal of repeated letters, and drop the axes of size 1, which broadcast."""
    view = view_of(x)
    axes: dict[str, tuple[int, int]] = {}
    for letter, size, stride in zip(letters, view.shape, view.strides):
        if size != x.shape[letters.index(letter)]:
            raise ValueError(f"the axes named {letter!r} differ in size in shape {x.shape}")
        if size != 1:
            axes[letter] = (size, stride + axes.get(letter, (0, 0))[1])
    shape, strides = (tuple([axis[n] for axis in axes.values()]) for n in (0, 1))
    return "".join(axes), viewed(x, View(shape, strides, view.offset))


def _summed(term: _Term, needed: str) -> _Term:
    letters, x = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return "".join(n for n in letters if n in needed), sum(x, axis=axes, dtype=x.dtype) if axes else x


def _arranged(term: _Term, groups: list[list[str]], sizes: dict[str, int]) -> Tensor:
    """One axis for each group of letters."""
    letters, x = term
    order = [letters.index(letter) for group in groups for letter in group if letter in letters]
    return reshape(
        viewed(x, view_of(x).permuted(order)), [prod(sizes.get(n, 1) for n in group) for group in groups]
    )


def _product(first: _Term, second: _Term, needed: str, sizes: dict[str, int]) -> _Term:
    first, second = _summed(first, needed + second[0]), _summed(second, needed + first[0])
    batch = [letter for letter in first[0] if letter in second[0] and letter in needed]
    depth = [letter for letter in first[0] if letter in second[0] and letter not in needed]
    rows, columns = ([letter for letter in own if letter not in batch + depth] for own, _ in (first, second))
    left = _arranged(first, [*([n] for n in batch), rows, depth], sizes)
    right = _arranged(second, [*([n] for n in batch), depth, columns], sizes)
    letters = "".join(batch + rows + columns)
    return letters, reshape(matmul(left, right) if depth else left * right, [sizes[n] for n in letters])
