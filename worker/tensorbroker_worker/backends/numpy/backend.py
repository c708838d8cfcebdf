"""NumPy as a backend: the reference, and the last fallback."""

import numpy as np

from tensorbroker_protocol.host import linux
from tensorbroker_protocol.messages.control import Capabilities, Limit, Survey
from tensorbroker_protocol.ops.dtypes import ALL, Spec
from tensorbroker_worker.backends.interface import Backend, JobControl, Setup
from tensorbroker_worker.backends.numpy.program import HostProgram
from tensorbroker_worker.backends.numpy.sequences import HostCache
from tensorbroker_worker.backends.subgraph import SMALL_NODES, Subgraph


class NumpyBackend(Backend):
    def __init__(self, setup: Setup) -> None:
        self._tasks = setup.tasks
        self.memory_limit = setup.memory_limit or linux.host_memory() // 2
        limits = (Limit("memory_bytes", self.memory_limit),)
        self.capabilities = Capabilities(f"NumPy {np.__version__}", tuple(sorted(ALL)), limits, "numpy")

    async def build(self, job: JobControl, code: Subgraph) -> HostProgram:
        return HostProgram(code) if len(code.members) <= SMALL_NODES else await self._tasks.think(HostProgram, code)

    def kv_cache(self, page: Spec, precision: str) -> HostCache:
        return HostCache(self._tasks, page)


def survey() -> Survey:
    return Survey((), None)


start = NumpyBackend
