"""The private torch names by which steps are noticed. Tested on torch 2.13."""

from collections.abc import Callable
from typing import Any

import torch

DISPATCHING_MODULES = ("torch.autograd", "torch.overrides", "torch.utils._device")
"""Under a default device, a call of `autograd.grad` goes through these modules and comes back to itself."""

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling

set_frame_compiler: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame
"""Sets what dynamo does with this thread's new frames, and returns the earlier setting. None turns it off."""

current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id
"""Returns -1 unless autograd has called this code, as reentrant activation checkpointing does."""


def gradient_maker() -> Any:
    """Return the function to which `backward` and `grad` give their outputs before they start the engine."""
    return torch.autograd._make_grads


def replace_gradient_maker(function: Any) -> None:
    torch.autograd._make_grads = function


def never_compile(dynamo: Any, function: Any) -> None:
    """Make dynamo leave this function's frames alone. Unlike `dynamo.disable`, this adds no frame of its own."""
    dynamo.eval_frame.skip_code(function.__code__)
