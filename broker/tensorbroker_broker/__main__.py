"""`python -m tensorbroker_broker`, which `tensorbroker serve`, LocalPool and the default pool all run."""

import argparse
import contextlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import zmq

from tensorbroker_broker import flags
from tensorbroker_broker.access import Access
from tensorbroker_broker.pool import devices, events, placement
from tensorbroker_broker.pool.policy import Policy
from tensorbroker_broker.pool.state import Pool
from tensorbroker_broker.server import Server
from tensorbroker_broker.store import location
from tensorbroker_broker.store.limits import StoreLimits
from tensorbroker_broker.store.location import Location
from tensorbroker_broker.store.server import ObjectStore
from tensorbroker_broker.supervision.address import claim
from tensorbroker_broker.supervision.own_clients import Api, Contact, OwnClients
from tensorbroker_broker.supervision.supervisor import Network, Site, Supervisor
from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.host import addresses, descriptors, keys, linux, places, sockets
from tensorbroker_protocol.host.addresses import ANY_HOST, Tcp
from tensorbroker_protocol.host.api import ApiSettings
from tensorbroker_protocol.messages.control import Survey
from tensorbroker_protocol.messages.notices import AddressTaken, Notice

if TYPE_CHECKING:
    from tensorbroker_broker.web.server import WebServer

_JOIN_GRACE_SECONDS = 1.5


class _Doors(NamedTuple):
    """A pool's two listening sockets, and what follows from their kind."""

    address: str
    broker: sockets.Router
    store: sockets.Socket
    store_address: str  # as a lease gives it
    store_location: Location
    site: Site
    access: Access | None
    are_ours: Callable[[], bool] = lambda: True  # false once their folder has been deleted


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not path.stat().st_size:
            path.unlink()


def _open_locally(given: str, options: argparse.Namespace, stack: contextlib.ExitStack) -> _Doors:
    address = f"ipc://{places.socket_path(given)}"
    if options.key or options.allow or options.ports:
        raise ValueError("--key, --allow and --ports are for a tcp:// address. Its folder guards an ipc:// pool.")
    if options.owner is not None:
        stack.callback(_remove_if_orphaned, places.socket_path(address).parent, options.owner)
    lock = claim(address, not options.detach and options.owner is None, stack)
    if options.detach:
        log = places.beside(address, "log")
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), 2)
        stack.callback(lambda: _remove_if_empty(log) if lock.held() else None)
    socket = stack.enter_context(sockets.listen(address))
    # A program's private pool ends with its folder, and its store is meant to.
    kept = location.of_local_pool(address) if options.owner is None else Location(places.beside(address, "objects"))
    store = f"ipc://{places.beside(address, 'store')}"
    site = Site(address, store, places.socket_path(address), None)
    return _Doors(address, socket, sockets.listen(store), store, kept, site, None, lock.held)


def _open_on_network(given: str, options: argparse.Namespace, stack: contextlib.ExitStack) -> _Doors:
    wanted = addresses.parse_tcp(given)
    if options.insecure and (options.key or options.allow):
        raise ValueError("--insecure runs a pool without keys, so it cannot go with --key or --allow")
    if not (options.insecure or (options.key and options.allow)):
        raise ValueError(
            "a pool on TCP needs --key and --allow: see `tensorbroker keygen`. "
            "Or pass --insecure, and whoever reaches it can use, join and stop it."
        )
    access = None if options.insecure else Access(keys.load(keys.SECRET, options.key), options.allow)
    secret = None if access is None else access.secret
    files = places.network_files()
    socket = stack.enter_context(sockets.listen(str(wanted), secret, options.ports))
    address, any_port = wanted._replace(port=sockets.port_of(socket)), Tcp(wanted.host)
    store = sockets.listen(str(any_port), secret, options.ports)
    store_at = Tcp(wanted.host, sockets.port_of(store))
    network = Network(any_port, Tcp(ANY_HOST), options.ports, access.own_workers if access else None)
    site = Site(str(address.from_here()), str(store_at.from_here()), files, network)
    kept = location.of_network_pool(address.port)
    return _Doors(str(address), socket, store, str(store_at._replace(host=ANY_HOST)), kept, site, access)


def _start(options: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[Server, _Doors]:
    if options.scratch is not None and options.owner is not None:
        stack.callback(_remove_if_orphaned, options.scratch, options.owner)
    given = options.address or places.default_address()
    remote = addresses.is_tcp(given)
    doors = (_open_on_network if remote else _open_locally)(given, options, stack)
    policy = Policy(
        cpu_workers=options.cpu_workers,
        devices=None if options.no_gpu else options.device,
        client_memory_limit=options.client_memory_limit,
        max_weight=options.max_weight,
        max_clients=options.max_clients,
        clients_by_descriptors=descriptors.most_clients(),
        start_timeout=options.start_timeout,
        stuck_timeout=options.stuck_timeout,
        idle_exit=10.0 if options.detach else None,
        join_grace=_JOIN_GRACE_SECONDS if remote else 0.0,
    )
    pool = Pool(policy, os.getpid(), doors.store_address, time.monotonic())
    if options.store:
        doors = doors._replace(store_location=Location(options.store.absolute()))
    kept = doors.store_location
    limits = StoreLimits(options.store_limit, options.key_store_limit)
    store = ObjectStore(doors.store, kept, pool.members.by_identity, doors.access, limits, doors.are_ours)
    stack.callback(store.close)
    supervisor = Supervisor(options.memory_limit, options.start_timeout, options.op_timeout, options.engine)
    supervisor.site = doors.site._replace(store_folder=kept.folder)
    stack.callback(supervisor.close)
    server = Server(doors.broker, pool, supervisor, store, doors.access, options.owner, doors.are_ours)
    if options.no_gpu:
        server.post(events.Surveyed(Survey((), placement.NO_GPU)))
    else:
        supervisor.probe()
        if options.device:
            # A mistake in it is then a reason not to start.
            devices.choose(options.device, survey := supervisor.await_survey())
            server.post(events.Surveyed(survey))
    return server, doors


def _start_web(
    options: argparse.Namespace, server: Server, address: str, stack: contextlib.ExitStack
) -> "WebServer":
    # Most pools are started by a client that waits for them, and have no use for these modules.
    from tensorbroker_broker.web.pages import Pages
    from tensorbroker_broker.web.server import WebServer

    web = WebServer(
        options.http, options.http_name or (), Pages(address, server.status(public=True), time.monotonic())
    )
    stack.callback(web.close)
    return web


def _bind_api(options: argparse.Namespace, stack: contextlib.ExitStack) -> Api:
    lists = (tuple(options.api_key or ()), tuple(options.http_name or ()))
    api = Api.bind(options.api, ApiSettings(*lists, options.api_queue, options.api_body_limit, options.insecure))
    stack.callback(api.listener.close)
    return api


def _remove_if_orphaned(folder: Path, owner: int) -> None:
    """A pool's owner removes its own folder, unless it was killed."""
    if os.getppid() != owner:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    options = flags.serve(sys.argv[1:])
    if options.detach and os.fork():
        os._exit(0)
    logging.basicConfig(format="tensorbroker: %(message)s")
    linux.raise_descriptor_limit()
    # The threads that turn connections away must keep up with a burst of them, however busy the loop is.
    sys.setswitchinterval(0.0002)
    launched = options.detach or options.owner is not None
    with contextlib.ExitStack() as stack:
        try:
            server, doors = _start(options, stack)
            api = _bind_api(options, stack) if options.api else None
            web = _start_web(options, server, doors.address, stack) if options.http else None
        except (BackendUnavailable, ValueError, OSError, zmq.ZMQError) as error:
            print(error if launched else f"tensorbroker: {error}", file=sys.stdout if launched else sys.stderr)
            if isinstance(error, AddressTaken):
                Notice.ADDRESS_TAKEN.send(options.notify)
            raise SystemExit(1) from None

        def each_second() -> None:
            if web is not None:
                web.pages.show(server.status(public=True), time.monotonic(), own.awaited)

        def announce() -> None:
            each_second()
            lines = [f"serving at {doors.address}"]
            lines += [f"dashboard at {web.endpoint}"] if web else []
            lines += [f"API at {api.endpoint}/v1"] if api else []
            with contextlib.suppress(BrokenPipeError):
                print("\n".join(lines), flush=True)
            if launched:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            Notice.SERVING.send(options.notify)

        own_keys = (doors.access.own_clients, doors.access.own_api) if doors.access else (None, None)
        contact = Contact(doors.site.broker, *own_keys)
        own = OwnClients(contact, options.model or (), doors.store_location.folder, api, announce)
        stack.callback(own.close)
        server.serve(own, each_second)
        if own.failed:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
