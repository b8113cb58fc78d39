"""Noticing a job's steps. A step is a backward pass, since a script need not have an optimizer."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchward.resume import internals
from torchward.resume.loops import sources


def watch(on_step: Callable[[Any], None], when_imported: Callable[..., None]) -> None:
    """Call `on_step` with the loss before each backward pass, and each `autograd.grad` that the user's code calls."""
    backward, grad = torch.autograd.backward, torch.autograd.grad
    notify = [on_step]

    @functools.wraps(backward)
    def counted_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and not internals.is_in_backward():
            notify[0](tensors)
        backward(tensors, *args, **kwargs)

    @functools.wraps(grad)
    def counted_grad(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_filename in sources.files:
            notify[0](outputs)
        return grad(outputs, *args, **kwargs)

    def hide_from_compiler(dynamo: Any) -> None:
        notify[0] = dynamo.disable(on_step)

    torch.autograd.backward, torch.autograd.grad = counted_backward, counted_grad
    when_imported("torch._dynamo", hide_from_compiler)
