import argparse
from pathlib import Path

import pytest

from tensorbroker_protocol.host.settings import Settings
from tensorbroker_protocol.host.sizes import parse_size


@pytest.fixture
def parse(tmp_path):
    def run(*flags, file=None, **variables):
        settings = Settings("serve", "")
        settings.add("address", nargs="?")
        settings.add("--memory-limit", type=parse_size)
        settings.add("--cpu-workers", type=int, default=1)
        settings.add("--insecure", action="store_true")
        settings.add("--http", type=int, nargs="?", const=80)
        settings.add("--store", type=Path)
        settings.add("--model", action="append")
        settings.add("--hidden", action="store_true", help=argparse.SUPPRESS)
        if file is not None:
            (tmp_path / "pool.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            flags = (*flags, "--config", str(tmp_path / "pool.toml"))
        environment = {f"TENSORBROKER_{name}": value for name, value in variables.items()}
        return settings.parse(flags, {"address": "TENSORBROKER_ADDRESS"}, environment)

    return run


def test_a_flag_beats_a_variable_which_beats_the_file_which_beats_the_default(parse):
    assert parse("--cpu-workers", "0", SERVE_CPU_WORKERS="3", file="cpu_workers = 2").cpu_workers == 0
    assert parse(SERVE_CPU_WORKERS="3", file="cpu_workers = 2").cpu_workers == 3
    assert parse(SERVE_CPU_WORKERS=" ", file="cpu_workers = 2").cpu_workers == 2
    assert parse(file="").cpu_workers == 1
    assert parse("--model", "a=1", file='model = ["b=2"]').model == ["a=1"]


def test_of_a_clients_variables_only_the_shared_ones_count(parse):
    options = parse(ADDRESS="here", MEMORY_LIMIT="1G", file='address = "there"')
    assert (options.address, options.memory_limit) == ("here", None)
    assert parse(ADDRESS="here", SERVE_ADDRESS="own").address == "own"
    assert parse("given", ADDRESS="here").address == "given"


def test_a_variable_can_name_the_file(parse, tmp_path):
    (tmp_path / "other.toml").write_text("cpu-workers = 5")
    assert parse(SERVE_CONFIG=str(tmp_path / "other.toml")).cpu_workers == 5


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        *[('memory_limit = "2GiB"', "memory_limit", 2**31), ("Memory-Limit = '2 gb'", "memory_limit", 2 * 10**9)],
        *[("memory_limit = 2e9", "memory_limit", 2 * 10**9), ('cpu_workers = "4"', "cpu_workers", 4)],
        *[("insecure = true", "insecure", True), ('insecure = "no"', "insecure", False)],
        *[("http = true", "http", 80), ("http = false", "http", None), ("http = 0", "http", 0)],
        *[('model = "a=x"', "model", ["a=x"]), ('[model]\na = "x"\nb = "y"', "model", ["a=x", "b=y"])],
    ],
)
def test_values_as_people_write_them(parse, line, name, value):
    assert getattr(parse(file=line), name) == value


def test_variables_hold_switches_and_lists(parse):
    options = parse(SERVE_INSECURE="1", SERVE_HTTP="on", SERVE_MODEL="a=x 'b=my file'")
    assert (options.insecure, options.http, options.model) == (True, 80, ["a=x", "b=my file"])


def test_a_path_in_the_file_starts_at_the_file(parse, tmp_path):
    assert parse(file='store = "objects"').store == tmp_path / "objects"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_a_file_saved_on_windows(parse, encoding):
    options = parse(file='# Zoë\'s pool\r\nmemory_limit = "512M"\r\n\r\ncpu_workers = 2\r\n'.encode(encoding))
    assert (options.memory_limit, options.cpu_workers) == (2**29, 2)


@pytest.mark.parametrize(
    ("flags", "given", "cause"),
    [
        ((), {"file": "memory_limt = 5"}, "pool.toml: unknown key 'memory_limt'. Did you mean memory_limit?"),
        ((), {"file": "hidden = true"}, "unknown key 'hidden'"),
        ((), {"SERVE_CPU_WORKER": "2"}, "Did you mean TENSORBROKER_SERVE_CPU_WORKERS?"),
        (("--memroy-limit=2G",), {}, "Did you mean --memory-limit?"),
        ((), {"file": "[serve]\ncpu_workers = 2"}, "no table [serve]"),
        ((), {"file": "cpu_workers = 2\ncpu-workers = 3"}, "cpu_workers is set twice"),
        ((), {"file": "http = 1\nmemory_limit = 2GiB\n"}, "in 'memory_limit = 2GiB'. A line is KEY = VALUE"),
        ((), {"file": "http =\u00a01"}, "in 'http =\\xa01'. Remove the invisible"),
        ((), {"file": "key = tbsec-12ab"}, "in 'key = tbsec-...'"),
        ((), {"file": "store = ''"}, "store: it is empty"),
        ((), {"file": 'store = "C:\\Users\\me"'}, "backslashes needs single quotes"),
        ((), {"file": 'store = "Zoë"'.encode("cp1252")}, "store is not UTF-8"),
        ((), {"file": 'memory_limit = "lots"'}, "pool.toml: memory_limit: 'lots' is not a size"),
        *[((), {"file": "http = 1\r\n".encode(kind)}, "as UTF-8, not UTF-16") for kind in ("utf-16", "utf-16-be")],
        ((), {"file": "store = true"}, "store: it takes a value"),
        ((), {"file": "store = ['a', 'b']"}, "store: it takes one value"),
        ((), {"SERVE_INSECURE": "maybe"}, "TENSORBROKER_SERVE_INSECURE: 'maybe' is neither true nor false"),
        (("--config", "/no/such.toml"), {}, "cannot read /no/such.toml: No such file"),
    ],
)
def test_a_mistake_is_named(parse, capsys, flags, given, cause):
    with pytest.raises(SystemExit, match="2"):
        parse(*flags, **given)
    assert cause in capsys.readouterr().err
