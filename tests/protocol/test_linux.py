import os
import subprocess

import pytest

from tensorbroker_protocol.host import linux
from tensorbroker_protocol.host.linux import usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_a_containers_quota_limits_the_usable_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_process_is_seen_to_end_with_or_without_proc(monkeypatch, has_keys):
    if not has_keys:
        monkeypatch.setattr(linux, "process_key", lambda pid: "")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        key = linux.process_key(child.pid)
        assert linux.is_running(child.pid, key)
    assert not linux.is_running(child.pid, key)
