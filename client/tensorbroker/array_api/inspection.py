"""What the namespace says about itself."""

from typing import Any

from tensorbroker import _client
from tensorbroker._client import Device
from tensorbroker._graph.dtypes import DType
from tensorbroker._tensor.operands import owner_for
from tensorbroker.array_api.data_types import isdtype
from tensorbroker_protocol.ops.dtypes import DTYPES, MAX_RANK


class Info:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return Device(owner_for(None))

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        kinds = {
            "real floating": "float32",
            "complex floating": "complex64",
            "integral": "int64",
            "indexing": "int64",
        }
        return {kind: DTYPES[name] for kind, name in kinds.items()}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes. Every worker has them all, if not on its GPU."""
        standard = {name: dtype for name, dtype in DTYPES.items() if name != "float16"}
        return {name: dtype for name, dtype in standard.items() if kind is None or isdtype(dtype, kind)}

    def devices(self) -> list[Device]:
        """The devices of the process's open clients."""
        return _client.open_devices()


def __array_namespace_info__() -> Info:
    return Info()
