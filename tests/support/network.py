"""Pools on TCP with their keys, and hosts made of network namespaces."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import tensorbroker as tb
from support.pools import COMMAND, end, status
from tensorbroker_protocol.host import keys

ROLES = {"alice": "client", "bob": "client", "rack": "worker", "root": "operator"}


class Team:
    """A folder with the keys of ROLES, of the pool and of a stranger, and the commands that were started."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.address = None
        self._processes = []
        for name in (*ROLES, "pool", "stranger"):
            keys.write_pair(self.folder / name)
        self.allow()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in reversed(self._processes):
            end(process)
            process.stdout.close()

    def allow(self, roles=ROLES, **settings):
        lines = (f"{role} {name} {self.public(name)} {settings.get(name, '')}\n" for name, role in roles.items())
        (self.folder / "next").write_text("".join(lines))
        (self.folder / "next").replace(self.folder / "allowed")

    def public(self, name):
        return (self.folder / f"{name}.pub").read_text().strip()

    def keys(self, name):
        return {"key": f"{self.folder}/{name}.key", "server_key": f"{self.folder}/pool.pub"}

    def flags(self, name):
        return ["--key", f"{self.folder}/{name}.key", "--server-key", f"{self.folder}/pool.pub"]

    def start(self, command, env=None):
        environment = os.environ | (env or {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._processes.append(subprocess.Popen(command, text=True, env=environment, **pipes))
        self._processes[-1].stdin.reconfigure(line_buffering=True)
        return self._processes[-1]

    def serve(self, *flags, address="tcp://127.0.0.1:*", secure=True, on=()):
        guard = (
            ["--key", self.folder / "pool.key", "--allow", self.folder / "allowed"] if secure else ["--insecure"]
        )
        rest = ["--address", address, "--store", self.folder / "objects", "--no-gpu", *flags]
        process = self.start([*on, *COMMAND, "serve", *guard, *rest])
        self.address = ready_at(process)
        return process

    def join(self, *flags, secure=True, on=(), env=None):
        guard = self.flags("rack") if secure else ["--insecure"]
        return self.start([*on, *COMMAND, "worker", self.address, *guard, *flags], env)

    def connect(self, name, backend="cpu", **options):
        return tb.connect(self.address, backend=backend, **self.keys(name), **options)

    def status(self):
        return status(self.address, **self.keys("root"))


def lending(backend):
    """The flags with which `worker` lends this backend. It finds a card by itself."""
    return ["--device", "software"] if backend == "software" else []


def ready_at(process):
    """The next address that a `serve` or `worker` command announces."""
    return next(line for line in process.stdout if "serving at" in line).split()[-1]


class Hosts:
    """Namespaces that see only one another, through a bridge in one more."""

    def __init__(self, prefix, names):
        self._prefix = prefix
        self.ip = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}

    def on(self, name):
        """What runs a command on a host."""
        return ["ip", "netns", "exec", self._prefix + name]

    def run(self, name, line):
        subprocess.run(["ip", "-n", self._prefix + name, *line.split()], check=True, capture_output=True)

    def cut(self, name):
        """Its packets vanish at the switch, and neither end is told."""
        self.run("switch", f"link set {name} nomaster")

    def restore(self, name):
        self.run("switch", f"link set {name} master switch")


@contextlib.contextmanager
def hosts(*names):
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need the ip command, from iproute2")
    prefix = f"tb{os.urandom(3).hex()}-"
    made = Hosts(prefix, names)
    with contextlib.ExitStack() as stack:
        try:
            for name in ("switch", *names):
                subprocess.run(["ip", "netns", "add", prefix + name], check=True, capture_output=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", prefix + name])
            made.run("switch", "link add switch up type bridge")
            for name in names:
                made.run("switch", f"link add {name} up master switch type veth peer eth0 netns {prefix}{name}")
                for line in (f"address add {made.ip[name]}/24 dev eth0", "link set eth0 up", "link set lo up"):
                    made.run(name, line)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
        yield made


def loopback_only():
    """What runs a command where it reaches no other host, and where all that it starts ends with it."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("network namespaces need the ip and unshare commands, from iproute2 and util-linux")
    namespaces = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    # The shell stays as the first process, which adopts the orphans.
    prefix = ["unshare", *namespaces, "sh", "-c", 'ip link set lo up && "$@"; exit', "sh"]
    if (tried := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"network namespaces cannot be made here: {tried.stderr.strip()}")
    return prefix
