"""Two changes to how dynamo traces for this backend, and for no other.

- Dynamo saves the state of CUDA's generator and asks for its stream, even for a function of CPU tensors. That
  starts CUDA, which costs memory on the card, and makes every later trace in a forked child fail.
- It starts no trace in PyTorch's own code, so `compile` on a module such as `nn.Sequential` would do nothing.
  It also leaves recurrent layers out, unless it is told otherwise.

Both come before it calls the backend. None of its hooks is so early and outlasts `torch.compiler.reset`, so two of
its functions are wrapped.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config, convert_frame, eval_frame, trace_rules

_tracing = threading.local()


def reasons_given() -> set[str]:
    """For running locally, by any graph of the `torch.compile` that this thread is tracing for."""
    return getattr(_tracing, "reasons", set())


@contextmanager
def without_cuda() -> Iterator[None]:
    """To this thread, PyTorch seems built without CUDA, unless the process has started that already.

    It holds dynamo's lock, since tracing of any kind changes settings of the whole process.
    """
    with convert_frame.compile_lock:
        is_built, thread = torch.cuda._is_compiled, threading.get_ident()

        def seems_built() -> bool:
            return bool(is_built() and (threading.get_ident() != thread or torch.cuda.is_initialized()))

        # Where CUDA seems to be missing, fake tensors would ask its driver for the count of cards all the same.
        unasked = mock.patch.object(torch._C, "_ensureCUDADeviceGuardSet", lambda: None, create=True)
        with mock.patch.object(torch.cuda, "_is_compiled", seems_built), unasked:
            yield


def prepare_for(backend: Callable[..., Any]) -> None:
    compile_frame, decorate = convert_frame._compile, eval_frame._TorchDynamoContext.__call__

    def ours(*wrappers: Any) -> Any:
        """What one call of `torch.compile` has made of the backend, if it is inside any of these."""
        compilers = (_unwrapped(x) for x in wrappers if callable(x))
        return next((x for x in compilers if getattr(x, "compiler_fn", x) is backend), None)

    @functools.wraps(compile_frame)
    def compile_without_cuda(*positional: Any, **named: Any) -> Any:
        if (compiler := ours(*positional, *named.values())) is None:
            return compile_frame(*positional, **named)
        _tracing.reasons = vars(compiler).setdefault("tensorbroker_reasons", set())
        # With dynamic=True, each float of a module, such as an epsilon, would be made a tensor at each call.
        floats_are_fixed = config.specialize_float or not config.assume_static_by_default
        with without_cuda(), config.patch(specialize_float=floats_are_fixed, allow_rnn=True):
            return compile_frame(*positional, **named)

    @functools.wraps(decorate)
    def decorate_any_module(context: Any, function: Any) -> Any:
        is_module = getattr(function, "__func__", None) is torch.nn.Module._call_impl
        if is_module and ours(context.callback) is not None and trace_rules.check(function.__self__.forward):
            function = _traceable(function.__self__)
        return decorate(context, function)

    convert_frame._compile, eval_frame._TorchDynamoContext.__call__ = compile_without_cuda, decorate_any_module


def _unwrapped(compiler: Any) -> Any:
    inner = getattr(compiler, "_torchdynamo_orig_backend", None)
    return compiler if inner is None else _unwrapped(inner)


def _traceable(module: Any) -> Callable[..., Any]:
    def forward(*positional: Any, **named: Any) -> Any:
        return module._call_impl(*positional, **named)

    # Dynamo keeps a few graphs for each code object, so modules must not share one.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_{id(module)}")
    return forward
