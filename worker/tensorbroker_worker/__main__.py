"""`python -m tensorbroker_worker probe | serve`, as the broker starts it."""

import argparse
import gc
import logging
import os
import signal
import sys
from pathlib import Path

import numpy as np

from tensorbroker_protocol import addresses, control, keys, linux, sockets
from tensorbroker_protocol.dtypes import ALL
from tensorbroker_worker import probe, selftest
from tensorbroker_worker.lanes import Lanes
from tensorbroker_worker.published import Published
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
        if not device.software:
            tasks.delegate(gc.collect)  # so that the first model does not wait for a helper to start
    store = Store(tasks, device, limit)
    lanes = Lanes(tasks, device.queue if device else None)
    selftest.check(Store(tasks, device, 2**20), lanes)

    lanes.op_timeout = options.op_timeout

    own_keys = None
    if given := os.environ.get("TENSORBROKER_WORKER_KEYS"):
        own_keys = keys.Keys(*map(bytes.fromhex, given.split()))
    # Each life has its own key, so nothing meant for a dead worker reaches a successor on the same port.
    secret = None if own_keys is None else keys.new_secret()
    socket = sockets.listen(options.address, secret, options.ports)
    address = options.address
    if options.advertise is not None:
        address = str(options.advertise._replace(port=options.advertise.port or sockets.port_of(socket)))
    server = Server(store, lanes, Published(store, options.store, own_keys), socket, options.blame_file)
    broker = sockets.Link(options.broker, keys=own_keys)
    public = None if secret is None else keys.public_of(secret)
    register = control.Register(
        os.environ["TENSORBROKER_WORKER_SECRET"], address, capabilities, os.getpid(), public
    )
    broker.send(control.TO_BROKER.encode([register]))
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
    serving.add_argument("--store", required=True)
    serving.add_argument("--address", required=True)
    serving.add_argument("--ports", type=addresses.parse_ports)
    serving.add_argument("--advertise", type=addresses.parse_tcp)
    serving.add_argument("--blame-file", required=True, type=Path)
    serving.add_argument("--adapter", help="its identity, from the probe; without it, NumPy")
    serving.add_argument("--memory-limit", type=int)
    serving.add_argument("--op-timeout", type=float)
    options = parser.parse_args()

    linux.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that the broker sees a kill, and blames no work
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
