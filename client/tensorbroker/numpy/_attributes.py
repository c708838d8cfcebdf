"""What `x.flags` and `x.flat` give."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tensorbroker.numpy._located import stand_in
from tensorbroker_protocol.ops.dtypes import Array


class Flags:
    """`x.flags`. Only `writeable` can be set."""

    def __init__(self, array: Any) -> None:
        vars(self)["_array"] = array

    def __getattr__(self, name: str) -> Any:
        return getattr(stand_in(self._array)[0].flags, name)

    def __getitem__(self, name: str) -> Any:
        return stand_in(self._array)[0].flags[name]  # type: ignore[index]

    def __setattr__(self, name: str, value: bool) -> None:
        if name not in ("writeable", "WRITEABLE", "W"):
            raise AttributeError(f"the flag {name} cannot be set")
        self._array.setflags(write=value)

    __setitem__ = __setattr__

    def __repr__(self) -> str:
        return repr(stand_in(self._array)[0].flags)


class flatiter:
    """`x.flat`."""

    def __init__(self, base: Any) -> None:
        self.base, self.index = base, 0

    @property
    def coords(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.index, self.base.shape)))

    def copy(self) -> Any:
        return self.base.flatten()

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        return self

    @cached_property
    def _elements(self) -> Any:
        return iter(self.base.ravel())

    def __next__(self) -> Any:
        element = next(self._elements)
        self.index += 1
        return element

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self.base.ravel(), dtype)

    def __getitem__(self, key: Any) -> Any:
        return self.base.ravel()[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        flat, functions = self.base.ravel(), self.base._functions
        flat[key] = functions.resize(value, flat[key].shape) if functions.size(value) > 1 else value
        if flat._base is not self.base._base:
            self.base[...] = flat.reshape(self.base.shape)
