"""PyTorch modules as models. PyTorch's own exporter writes one out, and it is loaded as any ONNX file is."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorbroker import onnx
from tensorbroker._client import Device
from tensorbroker._programs.compiled import checked_precision
from tensorbroker._programs.progress import progress
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import Unsupported

__all__ = ["load"]


def load(
    module: Any,
    example_inputs: Any,
    dynamic_shapes: Any = None,
    *,
    device: Device | None = None,
    precision: str = "highest",
) -> onnx.Model:
    """A model that does what the module does in evaluation mode, and can be published.

    `example_inputs` are one array or tensor, a tuple of them, or a dict by the names of `forward`'s arguments.
    Every size is fixed at theirs, unless `dynamic_shapes` frees it. That is as in `torch.export.export`, such as
    `({0: "batch"},)`.
    """
    precision = checked_precision(precision)
    try:
        import onnxscript  # noqa: F401
        import torch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: loading a module needs `pip install tensorbroker[torch]`") from None
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"tb.torch.load takes a torch.nn.Module, not {type(module).__name__}")

    def example(value: Any) -> Any:
        """A copy, since the exporter takes a tensor that is given twice for one input."""
        if isinstance(value, np.ndarray | Tensor):
            return torch.from_numpy(np.array(value))
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    positional: tuple[Any, ...] = ()
    named = {}
    if isinstance(example_inputs, Mapping):
        named = {name: example(value) for name, value in example_inputs.items()}
    else:
        positional = tuple(
            map(example, example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs])
        )
    modes = {part: part.training for part in module.modules()}
    with tempfile.TemporaryDirectory() as folder:
        try:
            with progress(f"exporting {type(module).__name__}"):
                options = {"kwargs": named, "dynamic_shapes": dynamic_shapes, "dynamo": True, "verbose": False}
                torch.onnx.export(
                    module.eval(), positional, path := Path(folder, "model.onnx"), external_data=True, **options
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            remedy = "Check that it runs on example_inputs, and that torch.export.export takes it."
            raise Unsupported(f"PyTorch cannot export this {type(module).__name__}: {cause}. {remedy}") from error
        finally:
            for part, mode in modes.items():
                part.training = mode
        return onnx.load(path, device=device, precision=precision)
