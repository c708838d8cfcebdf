"""`tensorbroker worker`: it starts and kills workers on this host, as a broker on another tells it to.

Its workers end whenever it loses the broker, which has then given them up or is dead itself. It joins again
as soon as it can, and clients replay their tensors on the new ones.
"""

import argparse
import contextlib
import logging
import platform
import sys
import time
from typing import Any

from tensorbroker_broker import flags
from tensorbroker_broker.pool import events
from tensorbroker_broker.pool.devices import choose, narrowed
from tensorbroker_broker.supervision.signals import Signals
from tensorbroker_broker.supervision.supervisor import Network, Site, Supervisor
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.host import addresses, keys, linux, places, sockets
from tensorbroker_protocol.host.addresses import Tcp
from tensorbroker_protocol.host.handshake import Diagnosis
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.notices import Notice
from tensorbroker_protocol.version import VERSION

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_FIRST_ANSWER_SECONDS = 10.0


class _Stopped(Exception):
    pass


class Agent:
    def __init__(self, options: argparse.Namespace, supervisor: Supervisor) -> None:
        if not addresses.is_tcp(options.address):
            raise ValueError(f"workers join a pool at an address like tcp://rack7:7600, not {options.address!r}")
        self._address = addresses.of_pool(options.address)
        self._keys = keys.load_pair(options.key, options.server_key)
        if (self._keys is None) != options.insecure:
            raise ValueError("give either --key and --server-key, or --insecure for a pool that has no keys")
        self._options = options
        self._supervisor = supervisor
        self._signals = Signals(options.owner)
        self._diagnosis = Diagnosis(self._address, self._keys)
        self._news = ""
        self._next_tick = time.monotonic() + 1
        self._silence = 0  # in ticks, so that a suspended machine gives no one up
        self._timeout = _FIRST_ANSWER_SECONDS

    def run(self) -> None:
        join = self._offer()
        while True:
            try:
                self._attend(join)
            except ConnectionError as error:
                if not self._diagnosis.in_doubt:
                    self._report(f"waiting for the pool at {self._address}: {error}")
            self._supervisor.close()
            resume = time.monotonic() + (0 if self._diagnosis.in_doubt else _RETRY_SECONDS)
            while time.monotonic() < resume:
                self._wait([], resume)

    def _offer(self) -> control.Join:
        options = self._options
        survey = control.Survey((), None)
        if options.device is None or any(device.strip().lower() != "cpu" for device in options.device):
            self._supervisor.probe()
            while not (found := [e for e in self._supervisor.reap() if isinstance(e, events.Surveyed)]):
                self._wait([], self._next_tick)
            survey = found[0].survey
        adapters, cpu_workers = choose(options.device, survey)
        if options.device is None and not adapters:
            obstacle = narrowed(None, survey).obstacle
            reason = obstacle.reason if obstacle else "its only adapter is a software renderer"
            log.warning("this host lends a CPU worker, since %s", reason)
        fixed = any(given is not None and given.port for given in (options.listen, options.advertise))
        if fixed and len(adapters) + cpu_workers > 1:
            raise ValueError("each worker needs a port of its own: leave the port out, and give --ports LOW-HIGH")
        if options.listen is not None:
            # A mistake here would otherwise show only as workers that never start.
            sockets.listen(str(options.listen._replace(port=0))).close(0)
        advertised = options.advertise or options.listen
        if options.advertise is not None and options.advertise.wildcard:
            raise ValueError("--advertise needs a host that clients can connect to")
        name = platform.node() if advertised is None or advertised.wildcard else advertised.host
        return control.Join(VERSION, name or "host", adapters, cpu_workers)

    def _attend(self, join: control.Join) -> None:
        """Obey the broker until it is lost, which raises ConnectionError."""
        link = sockets.Link(self._address, keeps_answers=True, keys=self._keys)
        self._silence, self._timeout = 0, _FIRST_ANSWER_SECONDS
        try:
            link.send(control.TO_BROKER.encode([join]))
            while self._silence <= self._timeout + 1:
                self._wait([link.socket, link.monitor.socket], self._next_tick)
                while (frames := link.receive(0)) is not None:
                    self._silence = 0
                    self._diagnosis.answered()
                    self._obey(link, join, control.FROM_BROKER.decode(frames[0])[0])
                for event in self._supervisor.reap():
                    if isinstance(event, events.WorkerExited):
                        log.warning("worker %s %s", event.worker, event.how)
                        link.send(control.TO_BROKER.encode([control.Exited(*event)]))
            raise ConnectionError(f"it has not answered for {self._timeout:g} s")
        except ConnectionError:
            self._diagnosis.failed(link)
            raise
        finally:
            link.close()

    def _obey(self, link: sockets.Link, join: control.Join, order: Any) -> None:
        match order:
            case control.Check():
                link.send(control.TO_BROKER.encode([control.Present()]))
            case control.Joined(store, timeout):
                self._timeout, self._news = timeout, ""
                self._supervisor.site = self._site(addresses.reached_through(store, self._address))
                _say(f"joined the pool at {self._address}")
                Notice.JOINED.send(self._options.notify)
            case control.Start(name, adapter, secret):
                self._supervisor.start(name, adapter, secret, join.cpu_workers)
            case control.Started(name, address):
                _say(f"{name} serving at {address}")
                Notice.SERVING.send(self._options.notify)
            case control.Kill(name, why):
                self._supervisor.kill(name, why)
            case control.Exiting():
                raise ConnectionError("it is stopping, or has given this host up")
            case control.Refused():
                raise order.exception()

    def _site(self, store: str) -> Site:
        listen, advertise, ports = self._options.listen, self._options.advertise, self._options.ports
        try:
            facing = addresses.host_facing(addresses.parse_tcp(self._address))
        except OSError as error:
            raise ConnectionError(str(error)) from None
        if listen is None and advertise is not None:
            # Behind a container's or a router's address, no interface here has the advertised one.
            listen = Tcp("::" if ":" in advertise.host else addresses.ANY_HOST, 0 if ports else advertise.port)
        listen = listen or Tcp(facing)
        advertise = advertise or Tcp(facing if listen.wildcard else listen.host)
        return Site(self._address, store, places.network_files(), Network(listen, advertise, ports, self._keys))

    def _wait(self, watched: list[Any], until: float) -> None:
        children = self._supervisor.error_pipes()
        items = [(item, sockets.POLLIN) for item in (*watched, self._signals.descriptor, *children)]
        for item, _ in sockets.poll(items, max(0, int((until - time.monotonic()) * 1000) + 1)):
            if item == self._signals.descriptor and self._signals.stops():
                raise _Stopped
            if item in children:
                children[item].relay_errors()
        if time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + 1
            self._silence += 1
            self._supervisor.tick()
            if self._signals.orphaned():
                raise _Stopped

    def _report(self, news: str) -> None:
        if news != self._news:
            self._news = news
            log.warning("%s", news)


def _say(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(line, flush=True)


def main() -> None:
    options = flags.worker(sys.argv[1:])
    logging.basicConfig(format="tensorbroker: %(message)s")
    linux.raise_descriptor_limit()
    try:
        supervisor = Supervisor(options.memory_limit, options.start_timeout, options.op_timeout, options.engine)
        with contextlib.closing(supervisor):
            Agent(options, supervisor).run()
    except _Stopped:
        pass
    except (Error, ValueError, OSError) as error:
        sys.exit(f"tensorbroker: {error}")


if __name__ == "__main__":
    main()
