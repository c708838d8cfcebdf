"""PyTorch's copy-on-write mark, which tells of a write to a tensor with no need to read the tensor.

A storage is marked with no other owner. Whatever then asks for the right to write clears the mark, and copies
nothing. So the mark can be trusted only if nobody had that right before. Only PyTorch's own memory can have it.
"""

import contextlib
import os
from functools import cached_property
from pathlib import Path

import torch

# `Tensor.data_ptr` asks for the right to write, which would clear the mark.
address_of, is_marked = torch._C._data_address, torch._C._is_cow_tensor


def _with_base(tensor: torch.Tensor) -> list[torch.Tensor]:
    base = tensor._base
    return [tensor] if base is None or base.untyped_storage() is not tensor.untyped_storage() else [tensor, base]


def is_alone(tensor: torch.Tensor) -> bool:
    """Does nothing else hold its memory? A NumPy array does so through a tensor, and so does a DLPack capsule."""
    known, holders = _with_base(tensor), torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    # The storage and each tensor are also held by their Python objects, and a view's base by the view.
    return bool(holders == 1 + len(known)) and all(x._use_count() == count for x, count in zip(known, (1, 2)))


class Marker:
    """For one set of weights, since it reads this process's mappings only once."""

    def mark(self, tensor: torch.Tensor) -> None:
        """If that is safe. A tensor in a checkpoint's mapping first moves to PyTorch's own memory."""
        storage = tensor.untyped_storage()
        # PyTorch fails if a marked storage is made larger, as a buffer may be. One with no counter needs the mark.
        keeps_size = isinstance(tensor, torch.nn.Parameter) or tensor.is_inference() or not storage.resizable()
        if not keeps_size or is_marked(tensor) or not is_alone(tensor):
            return
        if not storage.resizable() and any(address_of(tensor) in span for span in self._checkpoints):
            own = storage.clone()
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                for x in _with_base(tensor):
                    x.data = x.new_empty(0).set_(own, x.storage_offset(), x.shape, x.stride())
        with contextlib.suppress(RuntimeError):  # for memory that is not PyTorch's own
            torch._lazy_clone(tensor.detach())

    @cached_property
    def _checkpoints(self) -> list[range]:
        """The private mappings of files that PyTorch has made, which only its tensors can reach.

        It closes the file at once. Python's `mmap`, on which `numpy.memmap` stands, keeps its file open.
        """
        open_files = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
        lines = [os.fsdecode(line).split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
        return [
            range(*[int(end, 16) for end in span.split("-")])
            for span, rights, *_, name in lines
            if rights == "rw-p" and name.startswith("/") and name not in open_files
        ]
