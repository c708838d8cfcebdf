"""Lists the adapters. It is a process of its own, so that a crashing driver takes nothing else along."""

import os

from tensorbroker_protocol import codec
from tensorbroker_protocol.control import Survey
from tensorbroker_worker.backends import registry


def survey() -> Survey:
    """That of the first engine that has an adapter, or else why the first has none."""
    chosen = os.environ.get("TENSORBROKER_ENGINE")
    surveys = []
    for engine in [chosen] if chosen in registry.ENGINES[1:] else registry.ENGINES[1:]:
        if (found := registry.survey(engine)).adapters:
            return found
        surveys.append(found)
    return surveys[0]


def main() -> None:
    # Drivers print to standard output, so the result keeps a descriptor of its own.
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)
        result.write(codec.pack(survey()))
