"""A pool's status, written by hand."""

from tensorbroker_protocol.messages.compute import Tally
from tensorbroker_protocol.messages.figures import Counts, Histogram, ModelLoad, ModelStatus
from tensorbroker_protocol.messages.status import (
    BackendStatus,
    ClientStatus,
    Load,
    PublishedStatus,
    Status,
    Usage,
    WorkerStatus,
)

# Markup, a label's end, a new line, a terminal's escape and a reversal of the text's direction.
ODD_NAME = '<img src=x onerror="document.title=1">\\"} 1\n\x1b[2J\u202e'

USAGE = Usage(
    *(3, 3 * 2**20, 2**20, 0, 0, 2**30),
    requests=50,
    busy_seconds=2.0,
    queue_seconds=0.25,
    batches=(5, 0, 2, 1),
    fallbacks=(Tally("no float64", 7),),
)
CHAT = ModelStatus(
    "chat",
    Counts(Histogram((0, 3, 1), 0.002), (1,), 4, 0.1, Histogram((0, 45), 90), Histogram((3,), 0.0003), 20, 90),
    ModelLoad(0.4, 0.1, 9.0, 0.0004, 2.5, 0.03, 0.025, 2.0),
    weight_bytes=2**21,
    cache_bytes=2**20,
)
STATUS = Status(
    pid=10,
    workers=(
        WorkerStatus(
            "gpu0", "gpu", "Card", "ready", 11, 3, 2, USAGE, Load(300.0, 0.5, 0.002, 3.0, 0, 100.0), "", ""
        ),
        WorkerStatus(
            "cpu0", "cpu", "NumPy", "ready", 12, 0, 0, Usage(), Load(100.0, 0.1, 0.006, 1.0, 0, 100.0), "", ""
        ),
    ),
    clients=(
        ClientStatus(21, "gpu0", 1.0, None, "ana", "train.py", 1, 2**20, 10.0, 0.1, None),
        ClientStatus(22, "gpu0", 2.0, 2**24, "ana", "train.py", 2, 2**21, 290.0, 0.4, None),
        ClientStatus(23, "gpu0", 1.0, None, "", ODD_NAME, 0, 0, 0.0, 0.0, None),
    ),
    backends=(
        BackendStatus("gpu", "available", "Card"),
        BackendStatus("software", "unavailable", "", "no software adapter is installed", "Install one."),
    ),
    published=(PublishedStatus("chat", 2**22, "model", "c" * 32, 1000.0), PublishedStatus(ODD_NAME, 8)),
    uptime_seconds=30.0,
    stopping=False,
    models=(CHAT, ModelStatus(ODD_NAME)),
    time=1600.0,
)
