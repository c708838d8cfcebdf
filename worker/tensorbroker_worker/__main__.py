"""`python -m tensorbroker_worker probe | serve`, as the broker starts it."""

import argparse
import gc
import logging
import os
import sys
from pathlib import Path

import numpy as np

from tensorbroker_protocol import control, linux, places, sockets
from tensorbroker_protocol.dtypes import ALL
from tensorbroker_worker import probe, selftest
from tensorbroker_worker.lanes import Lanes
from tensorbroker_worker.server import Server
from tensorbroker_worker.store import Store
from tensorbroker_worker.tasks import Tasks


def serve(options: argparse.Namespace) -> None:
    tasks = Tasks()
    device = None
    if options.adapter is None:
        limit = options.memory_limit or linux.host_memory() // 2
        limits = (control.Limit("memory_bytes", limit),)
        capabilities = control.Capabilities(f"NumPy {np.__version__}", tuple(sorted(ALL)), limits)
    else:
        from tensorbroker_worker.backends.wgpu.device import Device

        device = Device(tasks, options.adapter, options.memory_limit)
        limit, capabilities = device.pool.limit, device.capabilities
    store = Store(tasks, device, limit)
    lanes = Lanes(tasks, device.queue if device else None)
    selftest.check(Store(tasks, device, 2**20), lanes)

    blame_file = Path(f"{options.address.removeprefix('ipc://')}.running")
    server = Server(store, lanes, options.address, f"ipc://{places.beside(options.broker, 'store')}", blame_file)
    broker = sockets.Link(options.broker)
    secret = os.environ["TENSORBROKER_WORKER_SECRET"]
    broker.send(control.TO_BROKER.encode([control.Register(secret, options.address, capabilities)]))
    # What exists now lives for ever, and scanning it would be the slowest requests' whole delay.
    gc.freeze()
    server.serve(broker)
    server.close()
    broker.close()
    sockets.context().term()


def main() -> None:
    parser = argparse.ArgumentParser(prog="tensorbroker_worker")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("probe")
    serving = commands.add_parser("serve")
    serving.add_argument("--broker", required=True)
    serving.add_argument("--address", required=True)
    serving.add_argument("--adapter", type=int, help="its position in the probe's list; without it, NumPy")
    serving.add_argument("--memory-limit", type=int)
    options = parser.parse_args()

    linux.die_with_parent()
    linux.raise_descriptor_limit()
    logging.basicConfig(format=f"worker {os.getpid()}: %(message)s")
    np.seterr(all="ignore")
    # While a thread plans in Python, the loop waits this long for the interpreter after each system call.
    sys.setswitchinterval(0.0002)
    try:
        if options.command == "probe":
            probe.main()
        else:
            serve(options)
    except BaseException:
        logging.exception("stopped by an error")
        os._exit(1)
    # Threads may still be inside NumPy or the driver, and a normal exit would wait for them.
    os._exit(0)


if __name__ == "__main__":
    main()
