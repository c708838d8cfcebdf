"""With this folder on PYTHONPATH, no process finds PyTorch, just as if it were not installed."""

from importlib.machinery import PathFinder

_find = PathFinder.find_spec
PathFinder.find_spec = classmethod(
    lambda cls, name, path=None, target=None: None if name == "torch" else _find(name, path, target)
)
