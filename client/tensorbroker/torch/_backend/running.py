"""One call of one of dynamo's graphs: on the pool, or here."""

import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch

from tensorbroker._client import Device, default_session
from tensorbroker._models.aten.numbers import broken
from tensorbroker._models.model import Blueprint, Model
from tensorbroker._programs.publishing import hold
from tensorbroker._session.read_ahead import ReadAhead
from tensorbroker._session.session import Session
from tensorbroker._tensor.storage import node_to_read
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.torch._backend.boundary import Boundary, Fetched
from tensorbroker.torch._backend.exporting import Exported, exported
from tensorbroker.torch._backend.weights import Bindings
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import FallbackWarning, Unsupported
from tensorbroker_protocol.ops.dtypes import Array

_VARIANTS = 8
# A tensor that is new at this many calls in a row is no weight, unless it is a parameter. Fewer would mistake the
# buffers of a model's layers for such, where each layer is compiled and all share one graph.
_RESTLESS_CALLS = 64
_LIBRARIES = tuple(os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("tensorbroker", "torch"))
_OVERLAP = "it writes to a tensor that shares memory with another of its arguments."


class Local:
    def __init__(self, module: Any, reasons_given: set[str]) -> None:
        self.forward, self._given = module.forward, reasons_given

    def run(self, reason: str, *arguments: Any) -> Any:
        self.warn(reason)
        return self.forward(*arguments)

    def warn(self, reason: str, kind: str | None = None) -> None:
        """Once for each reason, or for each `kind` of reason."""
        if (kind or reason) not in self._given:
            frame, level = sys._getframe(), 1
            while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
                frame, level = frame.f_back, level + 1
            message = f"compiled code runs in this process, and not on the pool, because {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=level)
            self._given.add(kind or reason)  # only now, so that as an error it is raised each time


class _Variant:
    """An export, which may have assumed more of the sizes than dynamo has."""

    def __init__(self, export: Exported, precision: str | None) -> None:
        self.export = export
        self.bindings = Bindings([*export.weights], self._model)
        self._blueprint = Blueprint(export.graph._replace(precision=precision))

    def _model(self, session: Session, weights: dict[str, Tensor]) -> Model:
        constants = hold(session, self.export.constants) if self.export.constants else {}
        return Model(self._blueprint, weights | constants, Device(session))


class _Attempt:
    """A call that is under way, if there is a model. Closing it cancels what has not been read."""

    def __init__(self, session: Session, model: Model | None, inputs: Sequence[Array]) -> None:
        self.model, self._reads = model, ReadAhead(session)
        outputs = () if model is None else model(*inputs)
        self._outputs = outputs if type(outputs) is tuple else (outputs,)
        if self._outputs:
            self._reads.ask([self._reads.hold(node_to_read(self._outputs[0]))], session.connection.options.timeout)

    def arrays(self) -> list[Array]:
        return [self._reads.take(node_to_read(output), None, writeable=True) for output in self._outputs]

    def close(self) -> None:
        self._reads.close()


class Remote:
    def __init__(self, boundary: Boundary, local: Local, precision: str | None) -> None:
        self._boundary, self._local, self._precision = boundary, local, precision
        self._weights = boundary.weights
        self._varying = [n for n, shape in boundary.shapes.items() if None in shape]
        self._variants: list[_Variant] = []
        self._by_shapes: Cache[tuple[Any, ...], _Variant] = Cache(2**12)
        self._refusal: str | None = None
        self._uploads: Counter[int] = Counter()  # in a row, for each argument
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self, *arguments: Any) -> Any:
        shapes = tuple([arguments[n].shape for n in self._varying])
        if (variant := self._by_shapes.get(shapes) or self._variant(arguments, shapes)) is None:
            return self._local.run(self._refusal or "", *arguments)
        export, numbers = variant.export, self._boundary.numbers
        if not export.graph.outputs:
            return self._local.forward(*arguments)  # it only makes views, or works out sizes
        if export.written and self._overlaps(arguments, export.written):
            return self._local.run(_OVERLAP, *arguments)
        inputs = [_array(arguments[n], numbers.get(n)) for n in export.inputs]
        try:
            arrays = self._computed(variant, arguments, inputs)
        except (Unsupported, ValueError, TypeError, IndexError) as error:
            refusal = error
        else:
            fetched = list(map(_value, arrays, self._boundary.fetched))
            for position, array in zip(export.written, arrays[len(fetched) :]):
                arguments[position].detach().copy_(torch.from_numpy(array))
            return self._boundary.results(arguments, fetched)
        # Nothing has been written yet. If the fault is the input's, PyTorch raises its own error.
        results = self._local.forward(*arguments)
        self._local.warn(f"the pool refused its inputs: {refusal}", type(refusal).__name__)
        return results

    def _computed(self, variant: _Variant, arguments: Sequence[Any], inputs: Sequence[Array]) -> list[Array]:
        """Looking for changed weights takes as long as a small model does, so the worker does not wait for that."""
        session, positions = default_session(), variant.export.weights
        with closing(_Attempt(session, variant.bindings.likely(session), inputs)) as attempt:
            model, uploaded = variant.bindings.model(session, [arguments[n] for n in positions.values()])
            if uploaded or self._uploads:
                self._note_uploads(arguments, [positions[key] for key in uploaded])
            if model is attempt.model:
                return attempt.arrays()
        with closing(_Attempt(session, model, inputs)) as attempt:
            return attempt.arrays()

    def _variant(self, arguments: Sequence[Any], shapes: tuple[Any, ...]) -> _Variant | None:
        # A forked child must not wait for a thread that it does not have.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            for variant in self._variants:
                if _serves(variant.export, arguments):
                    return self._by_shapes.put(shapes, variant)
            if self._refusal is None and len(self._variants) == _VARIANTS:
                self._refusal = "PyTorch exports it for only one size at a time, and it has been given many."
            if self._refusal is None:
                try:
                    variant = _Variant(exported(self._boundary, arguments, self._weights), self._precision)
                except Unsupported as reason:
                    self._refusal = str(reason)
                else:
                    self._variants.append(variant)
                    return self._by_shapes.put(shapes, variant)
            return None

    def _overlaps(self, arguments: Sequence[Any], written: Sequence[int]) -> bool:
        tensors = {n: arguments[n] for n in self._boundary.shapes}
        return any(torch._C._is_alias_of(arguments[n], x) for n in written for m, x in tensors.items() if m != n)

    def _note_uploads(self, arguments: Sequence[Any], positions: Sequence[int]) -> None:
        plain = [n for n in positions if not isinstance(arguments[n], torch.nn.Parameter)]
        self._uploads = Counter({n: self._uploads[n] + 1 for n in plain})
        if restless := {n for n, count in self._uploads.items() if count >= _RESTLESS_CALLS}:
            self._weights = [n for n in self._weights if n not in restless]
            self._variants, self._by_shapes = [], Cache(2**12)


def _serves(export: Exported, arguments: Sequence[Any]) -> bool:
    shapes = [getattr(arguments[n], "shape", ()) for n in export.inputs]
    for port, shape in zip(export.graph.inputs, shapes):
        if any(type(fixed) is int and fixed != size for fixed, size in zip(port.shape or (), shape)):
            return False
    return broken(export.graph, shapes) is None


def _array(value: Any, number: torch.dtype | None) -> Array:
    """As the model takes it. `Tensor.numpy` would forbid the caller ever to resize its tensor."""
    if number is not None:
        return np.array(float(value), "float64" if number == torch.float64 else "float32")
    if value.requires_grad or value.dtype == torch.bfloat16 or value.is_conj() or value.is_neg():
        value = value.detach().resolve_conj().resolve_neg()
        value = value.float() if value.dtype == torch.bfloat16 else value
    # Exporting a weight's own memory would count as a write to it.
    return np.from_dlpack(value.clone() if torch._C._is_cow_tensor(value) else value)


def _value(array: Array, fetched: Fetched) -> Any:
    if fetched.dtype is None:
        return array.item()
    tensor = torch.from_numpy(array)
    tensor = tensor if tensor.dtype == fetched.dtype else tensor.to(fetched.dtype)
    return tensor if fetched.axes is None else tensor.permute(fetched.axes)
