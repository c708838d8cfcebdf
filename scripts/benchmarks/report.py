"""Runs one group, and prints each figure beside its peer and its target."""

import os
import time
import traceback
from dataclasses import dataclass, field
from importlib.util import find_spec

import tensorbroker as tb
from benchmarks import measure
from benchmarks.groups import GROUPS
from benchmarks.measure import Row, Skipped


@dataclass
class Report:
    rows: list[Row] = field(default_factory=list)
    skipped: str | None = None  # the reason
    failed: bool = False
    preparing_seconds: float = 0
    measuring_seconds: float = 0


def line(row: Row) -> str:
    peer = "" if row.peer is None else f"{row.peer_name} {row.peer:.5g}"
    bounds = [
        f"{sign} {bound:g}" for sign, bound in ((">=", row.at_least), ("<=", row.at_most)) if bound is not None
    ]
    verdict = "" if not bounds else "met" if row.met else "MISSED"
    spread = "" if row.spread is None else "from {:.3g} to {:.3g}".format(*row.spread)
    measured = f"{row.work:<50}{row.ours:>9.5g} {row.unit:<12}{peer:<38}"
    return f"{measured}{row.figure:>7.3g}  {', '.join(bounds):<15}{verdict:<8}{spread}"


def report(group: str) -> Report:
    """It sets this process's environment and its fork server, so a process runs one group."""
    found, started, on_torch = Report(), time.monotonic(), group.startswith("torch-")
    os.environ["TENSORBROKER_ENGINE"] = "torch" if on_torch else "wgpu"
    try:
        if on_torch and find_spec("torch") is None:
            raise Skipped("PyTorch is not installed")
        for row in GROUPS[group]():
            print(line(row), flush=True)
            found.rows.append(row)
    except (Skipped, tb.BackendUnavailable) as reason:
        found.skipped = " ".join(str(reason).splitlines()[:2])
        print(f"{group}: skipped: {found.skipped}\n", flush=True)
        return found
    except Exception:
        traceback.print_exc()
        found.failed = True
    prepared = measure.start_measuring()
    found.preparing_seconds, found.measuring_seconds = prepared - started, time.monotonic() - prepared
    print(
        f"{group}: {prepared - started:.0f} s to prepare, {found.measuring_seconds:.0f} s to measure\n", flush=True
    )
    return found
