"""The steps that make tensors of a client's data."""

import contextlib
from typing import NamedTuple

import numpy as np

from tensorbroker_protocol.errors import Failure, ProtocolError
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Spec, raw_bytes
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.serving.mappings import unmapped
from tensorbroker_worker.serving.session import Session, Waiting


class Piece(NamedTuple):
    """A Chunk, joined with its frame."""

    id: int
    data: memoryview


class Uploads:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def upload(self, session: Session, step: compute.Upload) -> Waiting:
        spec = Spec(step.dtype, step.shape).checked()
        if not (session.quota.has_room(spec.nbytes) and self._memory.quota.has_room(spec.nbytes)):
            return self._upload_when_room(session, step, spec)
        self._take_upload(session, step, spec)
        return None

    async def _upload_when_room(self, session: Session, step: compute.Upload, spec: Spec) -> None:
        amounts = (session.quota, spec.nbytes), (self._memory.quota, spec.nbytes)
        with contextlib.suppress(MemoryError):  # the upload then fails likewise, and its tensor keeps the error
            await self._memory.wait_for_room(amounts, lambda: not session.closed)
        if not session.closed:
            self._take_upload(session, step, spec)

    def _take_upload(self, session: Session, step: compute.Upload, spec: Spec) -> None:
        size = spec.nbytes
        if step.data is not None and len(step.data) != size:
            raise ProtocolError(f"{spec} has {size} bytes, not {len(step.data)}")
        value = Value(spec)
        try:
            session.tensors.admit(size)
            if step.data is not None:
                value.host = spec.over(step.data)
            elif step.segment is not None:
                value.host, value.borrowed = spec.over(session.mappings.of(step.segment, size)), True
            else:
                value.host = np.empty(spec.shape, spec.dtype)
        except MemoryError as error:
            value.failure = Failure.of(error)
        except OSError as error:
            value.failure = unmapped(error)
        session.tensors.put(step.id, value)
        if size and step.data is None and step.segment is None:
            # The array holds whatever its memory held before, so it cannot be used until it is filled.
            session.tensors.arriving[step.id] = size

    async def add_piece(self, session: Session, step: Piece) -> None:
        tensor, data = step
        left = session.tensors.arriving.get(tensor, 0)
        if not 0 < len(data) <= left:
            raise ProtocolError(f"tensor {tensor} awaits {left} bytes, not {len(data)}")
        host = session.tensors.by_id[tensor].host
        if host is not None:
            target = raw_bytes(host)[-left:][: len(data)]
            await self._memory.tasks.in_thread(np.copyto, target, np.frombuffer(data, np.uint8))
        session.tensors.arriving[tensor] -= len(data)
        if not session.tensors.arriving[tensor]:
            del session.tensors.arriving[tensor]
