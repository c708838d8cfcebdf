"""From a module to a model on the pool. PyTorch is imported only by the call."""

from typing import Any

from tensorbroker._client import Device, session_for
from tensorbroker._models.model import Model
from tensorbroker._programs.compiled import checked_precision
from tensorbroker._programs.progress import progress
from tensorbroker._programs.publishing import hold
from tensorbroker_protocol.errors import Unsupported


def load(
    module: Any,
    example_inputs: Any,
    dynamic_shapes: Any = None,
    *,
    weights: Any = None,
    device: Device | None = None,
    precision: str | None = None,
) -> Model:
    """A model that does what the module does in evaluation mode, and can be published.

    `example_inputs` are one array or tensor, a tuple of them, or a dict by the names of `forward`'s arguments.
    Every size is fixed at theirs, unless `dynamic_shapes` frees it. That is as in `torch.export.export`, and a
    size may also be freed by a name, as in `({0: "batch"},)`.

    `weights` take the place of the module's own, which may then be on the meta device. They are a safetensors
    file or an index of several, as a path or an hf:// name, or a dict with the keys of its `state_dict`.

    `precision` is as in `tb.compile`. Without it, each product has that of its dtype, as in PyTorch.
    """
    precision = None if precision is None else checked_precision(precision)
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: loading a module needs `pip install tensorbroker[torch]`") from None
    from tensorbroker.torch._checkpoints import Hollow, hollow, refuse_meta
    from tensorbroker.torch._convert import stored
    from tensorbroker.torch._exporting import exported

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"tb.torch.load takes a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise Unsupported("torch.export does not take TorchScript: load the module that it was made from")
    if weights is None:
        refuse_meta(module)
    module, contents = Hollow(module, {}) if weights is None else hollow(module, weights, device)
    with progress(f"exporting {type(module).__name__}"):
        graph, tensors = exported(module, example_inputs, dynamic_shapes)
    session = session_for(device)
    names = {key: key.rstrip("'") for key in tensors}  # a stand-in must never be taken for a weight
    arrays = {key: contents[name] if name in contents else stored(tensors[key]) for key, name in names.items()}
    return Model(graph._replace(precision=precision), hold(session, arrays), Device(session))
