"""A model behind onnxruntime's interface."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

from tensorbroker._client import Device, session_for
from tensorbroker._models.graph import Port
from tensorbroker._models.narrow import BY_NAME
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.onnx._loading import with_proto
from tensorbroker_protocol.errors import Cancelled, Unsupported
from tensorbroker_protocol.ops.dtypes import Array

_TYPE_NAMES = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1"}
_POLL_SECONDS = 0.01  # between looks at a run's `terminate`
_WAITING_THREADS = 64  # a whole batch. Thousands would starve an event loop of the interpreter


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """onnxruntime's class of this name, on the pool. Providers, and options for speed, change nothing.

    Options that ask for other results or for files raise Unsupported. `device` and `precision` are as in
    `tb.onnx.load`.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        device: Device | None = None,
        precision: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._model, proto = with_proto(path_or_bytes, device, precision, partial(_check_options, sess_options))
        self._options = sess_options
        self._model_path = None if isinstance(path_or_bytes, bytes) else path_or_bytes  # which Optimum reads
        version = proto.model_version if proto.HasField("model_version") else 2**63 - 1
        names = (proto.producer_name, proto.graph.name, proto.domain, proto.doc_string, proto.graph.doc_string)
        self._metadata = ModelMetadata(*names, version, {entry.key: entry.value for entry in proto.metadata_props})
        InferenceSession.set_providers(self, providers, provider_options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Array]:
        """The named outputs, or all of them, as NumPy arrays."""
        return _read_unless_ended(self._start(output_names, input_feed, run_options), run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` on another thread. `error` is "" after a success."""

        def finish() -> None:
            try:
                deadline.slice()  # which raises if the timeout has passed in the queue
                outputs, problem = _read_unless_ended(started, run_options), ""
            except Exception as error:
                outputs, problem = [], f"{type(error).__name__}: {error}"
            runs.make_room()
            callback(outputs, user_data, problem)

        started = self._start(output_names, input_feed, run_options)
        deadline = session_for(self._model._device).connection.deadline()
        runs = _runs.get(os.getpid()) or _runs.setdefault(os.getpid(), _Runs())
        runs.add(finish)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_described, self._model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_described, self._model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_described, self._model._blueprint.graph.defaults))

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> Any:
        if self._options is None and (onnxruntime := sys.modules.get("onnxruntime")):
            self._options = onnxruntime.SessionOptions()
        return self._options

    def get_providers(self) -> list[str]:
        """Those that were asked for, since libraries check that they got them."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        pairs: list[Any] = [(item, {}) if isinstance(item, str) else item for item in providers or ()]
        self._providers = dict(pairs) | dict(zip(dict(pairs), provider_options or ()))
        self._providers.setdefault("CPUExecutionProvider", {})

    def disable_fallback(self) -> None:
        """This concerns onnxruntime's providers, so it changes nothing."""

    enable_fallback = disable_fallback

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("io_binding", "run_with_", "end_profiling")):
            raise _Lacking(f"the pool has no {name}: use `run`, or `tb.onnx.patch_onnxruntime()`")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _start(
        self, chosen: Sequence[str] | None, feed: Mapping[str, Any], options: Any
    ) -> list[tuple[Port, Tensor]]:
        if getattr(options, "terminate", False):
            return []
        if _is_onnxruntimes(options, "RunOptions"):
            from tensorbroker.onnx._options import check_run_options

            check_run_options(options)
        model = self._model
        names = [port.name for port in model.outputs]
        if isinstance(chosen, str):
            raise TypeError(f"output_names is a list of names, such as [{chosen!r}], or None for all")
        if unknown := [name for name in chosen or () if name not in names]:
            raise ValueError(f"there is no output {unknown[0]!r}. The model gives {', '.join(names)}.")
        if missing := [port.name for port in model.inputs if port.name not in feed]:
            raise ValueError(f"the inputs {missing} are missing from the feed, which has {list(feed)}")
        results = model({name: x.numpy() if type(x).__name__ == "OrtValue" else x for name, x in feed.items()})
        pairs = dict(zip(names, zip(model.outputs, results if isinstance(results, tuple) else [results])))
        return [pairs[name] for name in chosen or names]


class _Runs:
    """Each run gets a thread, in turn, and makes room for the next once it has stopped waiting."""

    def __init__(self) -> None:
        self._queue: deque[Callable[[], None]] = deque()
        self._room = _WAITING_THREADS
        self._lock = threading.Lock()

    def add(self, finish: Callable[[], None]) -> None:
        self._queue.append(finish)
        self._start_next(0)

    def make_room(self) -> None:
        self._start_next(1)

    def _start_next(self, freed: int) -> None:
        with self._lock:
            self._room += freed
            if not (self._room and self._queue):
                return
            self._room -= 1
            finish = self._queue.popleft()
        threading.Thread(target=finish, name="tensorbroker run_async").start()


_runs: dict[int, _Runs] = {}  # by process, since a forked child has none of its parent's threads


class _Lacking(Unsupported, AttributeError):
    pass


def _is_onnxruntimes(value: Any, kind: str) -> bool:
    """A session needs onnxruntime only to look into the options that came from it."""
    return isinstance(value, getattr(sys.modules.get("onnxruntime"), kind, ()))


def _check_options(options: Any, proto: Any) -> None:
    if _is_onnxruntimes(options, "SessionOptions"):
        from tensorbroker.onnx._options import check_session_options

        check_session_options(options, proto)


def _read_unless_ended(outputs: Sequence[tuple[Port, Tensor]], options: Any) -> list[Array]:
    """Another thread may set the options' `terminate` at any time. If it was set at first, there are no outputs."""

    def read() -> None:
        try:
            answer.set_result(_read(outputs))
        except Exception as error:
            answer.set_exception(error)

    if options is None:
        return _read(outputs)
    answer: Future[list[Array]] = Future()
    reader = threading.Thread(target=read, name="tensorbroker run", daemon=True)
    while outputs and not getattr(options, "terminate", False):
        if reader.ident is None:
            reader.start()
        if wait([answer], _POLL_SECONDS).done:
            return answer.result()
    raise Cancelled("the run was ended, since the `terminate` of its options is set. Clear that to use them again.")


def _read(outputs: Sequence[tuple[Port, Tensor]]) -> list[Array]:
    """The onnx package has taught NumPy the names of the narrow types."""
    return [x.numpy().astype(port.dtype) if port.dtype in BY_NAME else x.numpy() for port, x in outputs]


def _described(port: Port) -> NodeArg:
    name = port.dtype or "undefined"
    return NodeArg(port.name, f"tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})", list(port.shape or ()))
