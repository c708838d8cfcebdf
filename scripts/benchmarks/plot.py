"""The headline's picture: texts and tokens a second against the number of embedding clients."""

import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Row

GROUP = "torch-mixing"
_PANELS = {"texts/s": "Embeddings: texts a second", "tokens/s": "Chat, at the same time: tokens a second"}
_WIDTH = 0.4  # of a bar


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (unit, title) in zip(figure.subplots(1, 2), _PANELS.items()):
        points = sorted((int(re.findall(r"(\d+) client", row.work)[0]), row) for row in rows if row.unit == unit)
        sides = {
            "one tensorbroker worker": ([row.ours for _, row in points], -_WIDTH / 2, "#1f6fb2"),
            "two dedicated servers on the same card": ([row.peer for _, row in points], _WIDTH / 2, "#b0b4b8"),
        }
        for name, (rates, offset, colour) in sides.items():
            bars = axes.bar([n + offset for n in range(len(points))], rates, _WIDTH, label=name, color=colour)
            axes.bar_label(bars, fmt=lambda rate: f"{rate / 1000:.1f}k", fontsize=8, padding=2)
        axes.set_xticks(range(len(points)), labels=[str(clients) for clients, _ in points])
        axes.set(xlabel="embedding clients", title=title, yticks=[])
        axes.margins(y=0.1)
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
