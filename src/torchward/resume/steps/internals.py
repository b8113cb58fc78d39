"""The private torch names by which steps are noticed. Tested on torch 2.13."""

from collections.abc import Callable
from typing import Any

import torch

DISPATCHING_MODULES = ("torch.autograd", "torch.overrides", "torch.utils._device")
"""Under a default device, a call of `autograd.grad` goes through these modules and comes back to itself."""

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def gradient_maker() -> Any:
    """Return the function to which `backward` and `grad` give their outputs before they start the engine."""
    return torch.autograd._make_grads


def replace_gradient_maker(function: Any) -> None:
    torch.autograd._make_grads = function


def never_compile(dynamo: Any, *functions: Any) -> None:
    """Make dynamo leave these functions' frames alone. Unlike `dynamo.disable`, this adds no frame of its own."""
    for function in functions:
        dynamo.eval_frame.skip_code(function.__code__)


def is_in_backward() -> bool:
    """Whether autograd has called this code, as reentrant activation checkpointing does."""
    return bool(torch._C._current_graph_task_id() != -1)
