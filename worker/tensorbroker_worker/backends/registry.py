"""The engines, each of which is imported only by a process that uses it."""

from importlib import import_module

from tensorbroker_protocol.messages.control import Obstacle, Survey
from tensorbroker_worker.backends.interface import Backend, Setup

HOST = "numpy"  # every worker has it, for what its device cannot or need not run
ENGINES = (HOST, "wgpu", "torch")


def survey(engine: str) -> Survey:
    try:
        module = import_module(f"{__package__}.{engine}.backend")
    except Exception as error:
        package = '"tensorbroker[torch]"' if engine == "torch" else "tensorbroker"
        remedy = f"Reinstall it: pip uninstall {engine}, and then pip install {package}."
        return Survey((), Obstacle(f"{engine} cannot be loaded ({summary(error)})", remedy))
    found: Survey = module.survey()
    return found.replace(adapters=tuple(adapter.replace(engine=engine) for adapter in found.adapters))


def summary(error: BaseException) -> str:
    """One line, which can stand in a sentence."""
    first = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first:.300}".removesuffix(": ")


def start(engine: str, setup: Setup) -> Backend:
    backend: Backend = import_module(f"{__package__}.{engine}.backend").start(setup)
    return backend
