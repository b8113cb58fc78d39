"""Every private name of torch that this package uses. Tested on torch 2.4 to 2.13.

`checkpoint.internals.wrap` leaves a missing name alone and logs it. A loader is then skipped by loading its batches.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import dataloader
from torch.utils.hooks import RemovableHandle

from torchward.findings.debug import debug

_MODULE = "torch.utils.data.dataloader"
_SINGLE, _MULTI = "_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter"
_FETCH = "torch.utils.data._utils.fetch"

LOADER_ITERATORS: tuple[Any, ...] = (getattr(dataloader, _SINGLE, None), getattr(dataloader, _MULTI, None))
START_ITERATOR = (f"{_MODULE}:{_SINGLE}.__init__", f"{_MODULE}:{_MULTI}.__init__")
START_EPOCH = (f"{_MODULE}:_BaseDataLoaderIter.__init__", f"{_MODULE}:_BaseDataLoaderIter._reset")
RESET_WORKERS = f"{_MODULE}:{_MULTI}._reset"
NEXT_INDICES = f"{_MODULE}:_BaseDataLoaderIter._next_index"
NEXT_BATCH = (f"{_MODULE}:{_SINGLE}._next_data", f"{_MODULE}:{_MULTI}._next_data")
START_STREAM = f"{_FETCH}:_IterableDatasetFetcher.__init__"
FETCH = (f"{_FETCH}:_IterableDatasetFetcher.fetch", f"{_FETCH}:_MapDatasetFetcher.fetch")


def sampler_iterator(iterator: Any) -> Any:
    return iterator._sampler_iter


def stream_iterator(iterator: Any) -> Any:
    """Return the iterator over an `IterableDataset` that is read in this process, or None."""
    return getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", None)


def set_iterators(iterator: Any, sampler: Any, stream: Any) -> None:
    iterator._sampler_iter = sampler
    if stream is not None:
        iterator._dataset_fetcher.dataset_iter = stream


def set_sampler(iterator: Any, loader: Any, sampler: Any) -> None:
    iterator._index_sampler, iterator._sampler_iter = loader._index_sampler, sampler


@contextmanager
def without_sampler(loader: Any) -> Iterator[None]:
    """Have an iterator that starts in this block leave the sampler alone, whose `__iter__` may change it."""
    attributes, name = vars(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler, attributes[name] = attributes[name], ()
    try:
        yield
    finally:
        attributes[name] = sampler


def swap_worker_seed(iterator: Any, seed: int | None) -> int:
    """Set the seed from which workers are seeded, unless `seed` is None, and return it."""
    if seed is not None:
        iterator._base_seed = seed
    return int(iterator._base_seed)


def stop_workers(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def prefetch(iterator: Any, first_worker: int) -> None:
    for _ in range(first_worker):
        next(iterator._worker_queue_idx_cycle)
    for _ in range(iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()


TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""Attributes of a tensor. Each is None or a dict of hooks, and assigning a dict registers it."""


def next_hook_id() -> int:
    return RemovableHandle.next_id


def skip_hook_ids(first_free: int) -> None:
    RemovableHandle.next_id = max(RemovableHandle.next_id, first_free)


def has_compiled_anything() -> bool:
    """Return whether `torch.compile` has run in this process. If that cannot be told, assume so."""
    if (module := sys.modules.get("torch._dynamo.convert_frame")) is None:
        return False
    if not hasattr(module, "FRAME_COUNTER"):
        debug("cannot tell whether torch.compile is in use, so the inputs of modules are not recorded")
    return bool(getattr(module, "FRAME_COUNTER", True))


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Return the model inside `torch.compile` and `DistributedDataParallel`."""
    is_parallel = isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    inner = dict(model.named_children()).get("module" if is_parallel else "_orig_mod")
    return model if inner is None else unwrapped(inner)


def script_module_attributes(module: Any) -> dict[str, Any]:
    """Return the parameters, buffers and mode that a `torch._C.ScriptModule` holds."""
    classes: Any = torch._C
    found = dict(classes.ParameterDict(module).items()) | dict(classes.BufferDict(module).items())
    return found | ({"training": module.getattr("training")} if module.hasattr("training") else {})


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether `vmap` or another function transform has wrapped a tensor, whose values then cannot be read."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


_DDP_STATE = ("_modules", "_comm_hooks", "training", "require_backward_grad_sync", "require_forward_param_sync")
START_DDP = "torch.nn.parallel.distributed:DistributedDataParallel.__init__"


def is_parallel(model: torch.nn.Module) -> bool:
    return isinstance(model, torch.nn.parallel.DistributedDataParallel) or "_is_fsdp_managed_module" in vars(model)


def is_state_of_parallel(model: torch.nn.Module, name: str) -> bool:
    """The rest of DDP's attributes describe its reducer, and FSDP2 adds these hooks in its first forward pass."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return name in _DDP_STATE
    return name not in ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks")


def fsdp_modules() -> list[Any]:
    """Return the modules that `fully_shard` has been applied to."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    return [module for module in list(states) if hasattr(type(module), "_get_fsdp_state")]


def has_unreduced_gradient(parameter: Any) -> bool:
    """`parameter` is FSDP2's own object for a parameter."""
    unsharded = getattr(parameter, "_unsharded_param", None)
    return any(each is not None for each in (parameter.unsharded_accumulated_grad, getattr(unsharded, "grad", None)))


def bucket_order(model: Any) -> list[int]:
    """Return the order of DDP's parameters in its gradient buckets, or nothing if it has not rebuilt them."""
    data = model._get_ddp_logging_data()
    text = data.get("rebuilt_per_bucket_param_indices") or data.get("prev_iteration_grad_ready_order_indices", "")
    return [int(each) for each in text.replace(",", " ").split()]


def rebuild_buckets(model: Any, order: list[int]) -> None:
    """Show DDP a backward pass whose gradients arrive in this order. This is a collective."""
    build = getattr(model, "_build_params_for_reducer", None) or model._build_parameters_for_reducer
    parameters, reducer = build()[0], model.reducer
    if not model._has_rebuilt_buckets and not reducer._rebuild_buckets():
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        for index in order:
            parameters[index].grad = None
            inspect.unwrap(torch.autograd.backward)(parameters[index], torch.zeros_like(parameters[index]))
        reducer._rebuild_buckets()
    model._has_rebuilt_buckets = True
