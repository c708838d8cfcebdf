"""`scripts/fuzz TARGET [libFuzzer's flags]`."""

import sys
import tempfile
from functools import partial

import atheris

with atheris.instrument_imports(include=["tensorbroker_protocol", "tensorbroker_worker", "fuzzing"]):
    from fuzzing import targets
    from fuzzing.worker import Worker


def main():
    names = ("decoding", "messages", "host_graphs", "device_graphs")
    if len(sys.argv) < 2 or sys.argv[1] not in names:
        sys.exit(f"usage: scripts/fuzz {'|'.join(names)} [-max_total_time=SECONDS] [CORPUS or a saved input]")
    target = getattr(targets, sys.argv.pop(1))
    with tempfile.TemporaryDirectory() as folder:
        if target is not targets.decoding:
            target = partial(target, session=Worker(folder).session)
        defaults = ["-max_len=600", "-len_control=0", "-timeout=60", "-rss_limit_mb=4096"]
        atheris.Setup([sys.argv[0], *defaults, *sys.argv[1:]], target)
        atheris.Fuzz()


main()
