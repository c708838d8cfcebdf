"""Runs the chosen groups of benchmarks. It fails if a group does, or a target is missed."""

import argparse
import dataclasses
import json
import platform
from pathlib import Path

from benchmarks import plot
from benchmarks.groups import GROUPS, HEADLINE
from benchmarks.measure import in_new_process
from benchmarks.report import Report, report
from tensorbroker_protocol.host.linux import usable_cores

_SETS = {"headline": list(HEADLINE), "all": list(GROUPS)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    choices = f'"headline" (the default: {", ".join(HEADLINE)}), "all", or any of {", ".join(GROUPS)}'
    parser.add_argument("names", nargs="*", metavar="GROUP", default=["headline"], help=choices)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows there too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"draw {plot.GROUP} there")
    options = parser.parse_args()
    groups = list(dict.fromkeys(group for name in options.names for group in _SETS.get(name, [name])))
    if unknown := set(groups) - GROUPS.keys():
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if options.plot and plot.GROUP not in groups:
        parser.error(f"--plot draws {plot.GROUP}, which is not among the groups")
    machine = {"cores": usable_cores(), "python": platform.python_version()}
    print(", ".join(f"{name}: {value}" for name, value in machine.items()), flush=True)
    reports: dict[str, Report] = {}
    for group in groups:
        reports[group] = found = in_new_process(report, group) if len(groups) > 1 else report(group)
        # After each group, so that an interrupt loses little.
        if options.json:
            written = {"machine": machine, "groups": reports}
            options.json.write_text(json.dumps(written, indent=2, default=dataclasses.asdict))
        if options.plot and group == plot.GROUP and found.rows:
            plot.draw(found.rows, options.plot)
    problems = [f"failed: {group}" for group, found in reports.items() if found.failed]
    problems += [f"missed: {group}: {row.work}" for group in groups for row in reports[group].rows if not row.met]
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
