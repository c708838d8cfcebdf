"""Runs the chosen groups of benchmarks, and prints each figure beside its peer and its target.

It fails if a group does, or a target is missed.
"""

import argparse
import dataclasses
import json
import os
import platform
import traceback
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import tensorbroker as tb
from benchmarks import (
    actors,
    api,
    batching,
    captures,
    checks,
    compiling,
    crowd,
    dtypes,
    encoding,
    generation,
    hub,
    kernels,
    loading,
    mixing,
    models,
    neighbours,
    network,
    npbench,
    numpy_functions,
    overhead,
    overload,
    plot,
    products,
    returning,
    scaling,
    serving,
    sharing,
    side_by_side,
    sizes,
    spreading,
    torch_cpu,
    torch_engine,
    traffic,
    transport,
    tuning,
    weights,
)
from benchmarks.measure import Row, Skipped
from tensorbroker_protocol.host.linux import usable_cores

GROUPS = {
    "transport": transport.run,
    "actors": actors.run,
    "network": network.run,
    "kernels": kernels.run,
    "matmul": products.run,
    "library": kernels.run_library,
    "models": models.run,
    "shared-models": models.run_shared,
    "overhead": overhead.run,
    "serving": serving.run,
    "traffic": traffic.run,
    "mixed": sizes.run_mixed,
    "lengths": sizes.run_lengths,
    "writes": sizes.run_writes,
    "dtypes": dtypes.run,
    "loading": loading.run_on_gpu,
    "returning": returning.run,
    "cpu-loading": loading.run_on_cpu,
    "neighbours": neighbours.run_on_gpu,
    "cpu-neighbours": neighbours.run_on_cpu,
    "cpu-batching": batching.run,
    "cpu-encoding": encoding.run_on_cpu,
    "checks": checks.run,
    "captures": captures.run,
    "sharing": sharing.run,
    "recovery": sharing.run_recovery,
    "tuning": tuning.run,
    "scaling": scaling.run,
    "spreading": spreading.run,
    "crowd": crowd.run,
    "overload": overload.run,
    "torch-overload": overload.run,
    "spinning": transport.run_spinning,
    "cpu-functions": numpy_functions.run,
    "cpu-numpy": npbench.run_on_cpu,
    "numpy": npbench.run_on_gpu,
    "torch-numpy": npbench.run_on_gpu,
    "torch-numpy-large": npbench.run_large,
    "generation": generation.run,
    "api": api.run,
    "weights": weights.run,
    "torch-generation": generation.run,
    "torch-generation-8b": generation.run_large,
    "torch-api": api.run,
    "torch-mixing": mixing.run,
    "torch-weights": weights.run,
    "torch-arrays": torch_engine.run_arrays,
    "torch-float32": models.run,
    "torch-models": torch_engine.run_models,
    "torch-overhead": overhead.run,
    "torch-serving": serving.run,
    "torch-traffic": traffic.run_in_float16,
    "torch-encoding": encoding.run,
    "torch-hub": hub.run_on_gpu,
    "torch-cpu-hub": hub.run_on_cpu,
    "torch-compile": compiling.run,
    "torch-returning": returning.run,
    "torch-loading": loading.run_on_gpu,
    "torch-neighbours": neighbours.run_on_gpu,
    "torch-side-by-side": side_by_side.run,
    "torch-memory": torch_engine.run_memory,
    "torch-cpu": torch_cpu.run,
    "torch-cpu-batching": batching.run,
    "torch-cpu-compile": compiling.run_on_cpu,
    "torch-cpu-encoding": encoding.run_on_cpu,
    "torch-cpu-generation": generation.run_on_cpu,
}
CURVES = {
    **dict.fromkeys(("serving", "torch-serving"), "A perceptron"),
    **dict.fromkeys(("traffic", "torch-traffic"), "MiniLM on sentences of natural length"),
}


def line(row: Row) -> str:
    peer = "" if row.peer is None else f"{row.peer_name} {row.peer:.5g}"
    bounds = [
        f"{sign} {bound:g}" for sign, bound in ((">=", row.at_least), ("<=", row.at_most)) if bound is not None
    ]
    verdict = "" if not bounds else "met" if row.met else "MISSED"
    spread = "" if row.spread is None else "from {:.3g} to {:.3g}".format(*row.spread)
    measured = f"{row.work:<50}{row.ours:>9.5g} {row.unit:<12}{peer:<38}"
    return f"{measured}{row.figure:>7.3g}  {', '.join(bounds):<15}{verdict:<8}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows there too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"draw the last of {', '.join(CURVES)} there")
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"no such group: {', '.join(unknown)}")
    rows, skipped, failed = [], {}, []
    machine = {"cores": usable_cores(), "python": platform.python_version()}
    for group in options.groups or GROUPS:
        if group.startswith("torch-") and find_spec("torch") is None:
            skipped[group] = "PyTorch is not installed"
            print(f"{group}: skipped: {skipped[group]}")
            continue
        # The pools that a group starts for itself take the engine too.
        engine, first = {"TENSORBROKER_ENGINE": "torch" if group.startswith("torch-") else "wgpu"}, len(rows)
        with mock.patch.dict(os.environ, engine), tb.LocalPool() as pool:
            if "gpu" not in machine:
                machine["gpu"] = tb.backends(pool.address)[0].adapter
                print(", ".join(f"{name}: {value}" for name, value in machine.items()))
            try:
                for row in GROUPS[group](pool.address):
                    print(line(row), flush=True)
                    rows.append(row)
            except (Skipped, tb.BackendUnavailable) as reason:
                skipped[group] = " ".join(str(reason).splitlines()[:2])
                print(f"{group}: skipped: {skipped[group]}")
            except Exception:
                traceback.print_exc()
                failed.append(group)
        # After each group, so that an interrupt loses little.
        if options.json:
            table = [dataclasses.asdict(row) | {"met": row.met} for row in rows]
            options.json.write_text(json.dumps({"machine": machine, "rows": table, "skipped": skipped}, indent=2))
        if options.plot and group in CURVES and group not in (*skipped, *failed):
            curves = [row for row in rows[first:] if row.unit == "requests/s"]
            plot.draw(curves, f"{CURVES[group]}, {machine['gpu']}", options.plot)
    problems = [f"failed: {group}" for group in failed] + [f"missed: {row.work}" for row in rows if not row.met]
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
