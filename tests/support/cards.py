"""Code for `with_startup` that gives a machine a card."""

from pathlib import Path

# Makes the software adapter pass for a card.
AS_CARD = "from tensorbroker_worker.backends.wgpu.runtime import native; native.is_software = lambda adapter: False"


def stand_in_card(*uuids):
    tests = str(Path(__file__).parents[1])
    return f"sys.path.append({tests!r}); from support.cuda_on_cpu import install; install(*{uuids!r})"
