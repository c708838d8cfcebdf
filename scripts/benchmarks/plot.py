"""Throughput against the number of clients, from the rows of a group that has such a curve."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks.measure import Row


def draw(rows: Iterable[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    lines: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        if match := re.fullmatch(r"[^,]+, (\d+) clients?", row.work):
            lines["tensorbroker"][int(match[1])] = row.ours
            lines[row.peer_name][int(match[1])] = row.peer
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, points), marker in zip(lines.items(), "os^"):
        axes.plot(*zip(*sorted(points.items())), marker=marker, label=name)
    axes.set_xscale("log")
    axes.set_xticks(counts := sorted(lines["tensorbroker"]), labels=map(str, counts))
    axes.minorticks_off()
    axes.set(xlabel="clients", ylabel="requests per second", title=title, ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
