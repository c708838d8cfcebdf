"""The actor that holds a GPU or a CPU of Ray's, and lends it to the pool through `tensorbroker worker`."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable

import ray
from ray._private import accelerators

from tensorbroker._transport.launch import broker_command, start_with_notices
from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.host import cuda
from tensorbroker_protocol.messages.notices import Notice


def other_makers_gpus() -> str | None:
    """Such as "AMD GPUs", if Ray's GPUs on this node are not NVIDIA's. No public function of Ray's tells."""
    manager = accelerators.get_accelerator_manager_for_resource("GPU")
    maker = manager.__name__.removesuffix("GPUAcceleratorManager")
    return None if manager is accelerators.NvidiaGPUAcceleratorManager else f"{maker} GPUs"


def _assigned_card(host: str) -> str:
    ids = ray.get_gpu_ids()
    try:
        if (others := other_makers_gpus()) is not None:
            raise LookupError(f"Ray numbers {others} there, and only NVIDIA's can be lent")
        if len(ids) != 1:
            raise LookupError("a worker takes exactly one")
        return cuda.uuid_of(ids[0])
    except LookupError as error:
        raise BackendUnavailable(f"cannot tell which card Ray's GPU {ids} on {host} is: {error}") from None


class Lender:
    def __init__(self, arguments: list[str], key: str, on_gpu: bool) -> None:
        """Ray calls this again after each restart, perhaps on another node. If it raises, Ray gives up."""
        self._host = ray.util.get_node_ip_address()
        device = _assigned_card(self._host) if on_gpu else "cpu"
        command, environment = broker_command("tensorbroker_broker.joining")
        if on_gpu:
            # Ray can be told to leave this alone, and CUDA may show only the first of several MIG instances.
            environment = {**environment, "CUDA_VISIBLE_DEVICES": str(ray.get_gpu_ids()[0])}
        # Through a pipe the key is on no disk, and in no command line for other users to read.
        own = ["--device", device, "--listen", self._host, "--key", "/dev/stdin", "--owner", str(os.getpid())]
        process, self._notices = start_with_notices(
            [*command, *arguments, *own],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=environment,
            text=True,
            errors="replace",
        )
        assert process.stdin is not None and process.stderr is not None
        with process.stdin:
            process.stdin.write(key)
        self._process = process
        self._serving = threading.Event()
        self._complaint = "it gave no reason"
        self._hushed = False
        relay = threading.Thread(target=self._relay, args=(process.stderr,), daemon=True)
        relay.start()
        if self._notices.read(1) != Notice.JOINED:
            process.wait()
            relay.join()
            raise BackendUnavailable(f"the worker on {self._host} did not start: {self._complaint}")
        threading.Thread(target=self._watch, daemon=True).start()

    def obstacle(self, seconds: float) -> str | None:
        """Why the worker does not serve after this long, unless it does."""
        return (
            None if self._serving.wait(seconds) else f"the worker on {self._host} is not ready: {self._complaint}"
        )

    def hush(self) -> None:
        """The pool is being closed, so losing it is no news."""
        self._hushed = True

    def _relay(self, complaints: Iterable[str]) -> None:
        """Ray passes them on to the driver."""
        for line in complaints:
            if not self._hushed:
                self._complaint = line.strip().removeprefix("tensorbroker: ")
                print(line, end="", file=sys.stderr, flush=True)

    def _watch(self) -> None:
        while notice := self._notices.read(1):
            if notice == Notice.SERVING:
                self._serving.set()
        # The command replaces its own worker, so it has been killed. Ray restarts an actor that dies.
        os._exit(1)
