"""What `x.device` gives."""

from typing import Any, Self

from tensorbroker._client import Device


class ArrayDevice(Device, str):
    """Names the array's client. It is also the text "cpu", which libraries pass on to NumPy's own functions."""

    def __new__(cls, owner: Any) -> Self:
        return str.__new__(cls, "cpu")

    def __eq__(self, other: object) -> bool:
        return self._owner is other._owner if isinstance(other, Device) else other == "cpu"

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = Device.__hash__
