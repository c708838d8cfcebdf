"""`python -m tensorbroker_worker probe | serve`, as the broker starts it."""

import argparse
import gc
import logging
import os
import signal
import sys
from pathlib import Path

import numpy as np

from tensorbroker_protocol.host import addresses, descriptors, keys, linux, sockets
from tensorbroker_protocol.messages import control
from tensorbroker_worker import probe, selftest
from tensorbroker_worker.backends import registry
from tensorbroker_worker.backends.interface import Device, Setup
from tensorbroker_worker.loop.tasks import Tasks
from tensorbroker_worker.scheduling.lanes import Lanes
from tensorbroker_worker.scheduling.memory import Memory
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.server import Server


def serve(options: argparse.Namespace) -> None:
    tasks = Tasks()
    own_keys = None
    if given := os.environ.get("TENSORBROKER_WORKER_KEYS"):
        own_keys = keys.Keys(*map(bytes.fromhex, given.split()))
    # Keys are for users who do not trust one another, so a mistake in a kernel must not show one another's data.
    setup = Setup(tasks, options.adapter, options.memory_limit, checked=own_keys is not None)
    backend = registry.start(options.engine, setup)
    device = backend if isinstance(backend, Device) else None
    host = backend if device is None else registry.start(registry.HOST, setup)
    if device is not None and device.is_gpu:
        tasks.delegate(gc.collect)  # so that the first model does not wait for a helper to start
    memory = Memory(tasks, host, device, backend.memory_limit)
    lanes = Lanes(tasks, device)
    selftest.check(Memory(tasks, host, device, 2**20), lanes)
    lanes.op_timeout = options.op_timeout
    # Each life has its own key, so nothing meant for a dead worker reaches a successor on the same port.
    secret = None if own_keys is None else keys.new_secret()
    socket = sockets.listen(options.address, secret, options.ports, descriptors.most_worker_connections())
    address = options.address
    if options.advertise is not None:
        address = str(options.advertise._replace(port=options.advertise.port or sockets.port_of(socket)))
    published = Published(memory, options.store, own_keys, options.store_folder)
    server = Server(memory, lanes, published, socket, options.blame_file)
    broker = sockets.Link(options.broker, keys=own_keys)
    public = None if secret is None else keys.public_of(secret)
    register = control.Register(
        os.environ["TENSORBROKER_WORKER_SECRET"], address, backend.capabilities, os.getpid(), public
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
    probing = commands.add_parser("probe")
    probing.add_argument("--engine", choices=control.ENGINE_CHOICES, default="auto")
    probing.add_argument("--timeout", type=float, default=probe.TIMEOUT)
    serving = commands.add_parser("serve")
    serving.add_argument("--broker", required=True)
    serving.add_argument("--store", required=True)
    serving.add_argument("--store-folder", type=Path)
    serving.add_argument("--address", required=True)
    serving.add_argument("--ports", type=addresses.parse_ports)
    serving.add_argument("--advertise", type=addresses.parse_tcp)
    serving.add_argument("--blame-file", required=True, type=Path)
    serving.add_argument("--engine", choices=registry.ENGINES, default=registry.HOST)
    serving.add_argument("--adapter", help="its identity, from the probe")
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
            probe.main(options.engine, options.timeout)
        else:
            serve(options)
    except BaseException as error:
        logging.exception("stopped by an error")
        # The broker takes the last line as the cause, and CUDA's errors end in lines of general advice.
        print(registry.summary(error), file=sys.stderr, flush=True)
        os._exit(1)
    # Threads may still be inside NumPy or the driver, and a normal exit would wait for them.
    os._exit(0)


if __name__ == "__main__":
    main()
