"""Every private name of torch and torchdata that this package uses. Tested on torch 2.4 to 2.13, torchdata 0.11.

Where a name is missing, the feature that needs it is left out and the reason goes to the debug log. The functions for
a `StatefulDataLoader` are called only for a loader that `is_supported_loader` has accepted.
"""

import functools
import importlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch

from torchward.findings.debug import debug

# Functions and methods that are wrapped, as "module:attribute".
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_BASE = f"{_TORCHDATA}:_StatefulBaseDataLoaderIter"
_SINGLE = f"{_TORCHDATA}:_StatefulSingleProcessDataLoaderIter"
_MULTI = f"{_TORCHDATA}:_StatefulMultiProcessingDataLoaderIter"
_WITH_WORKERS = (_MULTI, "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter")

CREATE_ITERATOR = f"{_TORCHDATA}:StatefulDataLoader._get_iterator"
START_SAMPLER = (f"{_SINGLE}.__init__", f"{_BASE}._reset")
LOAD_SAMPLER_POSITION = (f"{_SINGLE}.load_state_dict", f"{_MULTI}._restore_main_state")
NEXT_INDICES = f"{_BASE}._next_index"
NEXT_BATCH_WITHOUT_WORKERS = f"{_SINGLE}._next_data"
NEXT_BATCH_FROM_WORKERS = f"{_MULTI}._next_data"
RESET_WORKERS = f"{_MULTI}._reset"
SERIALIZE_IN_WORKER = "torchdata.stateful_dataloader.worker:try_to_serialize"
DESERIALIZE_IN_WORKER = "torchdata.stateful_dataloader.worker:try_to_deserialize"
NEXT_PLAIN_BATCH = tuple(
    f"torch.utils.data.dataloader:_{kind}DataLoaderIter._next_data" for kind in ("SingleProcess", "MultiProcessing")
)
READ_FUNCTION = "_try_get_data"
READ_FROM_WORKERS = tuple(f"{kind}.{READ_FUNCTION}" for kind in _WITH_WORKERS)
STOP_WORKERS = tuple(
    f"{kind}.{method}" for kind in _WITH_WORKERS for method in ("_mark_worker_as_unavailable", "_shutdown_workers")
)
RAISE_FOR_DEAD_WORKER = "torch.utils.data._utils.signal_handling:_error_if_any_worker_fails"


def wrap(targets: str | tuple[str, ...], wrapper: Callable[..., Any]) -> None:
    """Replace each target with a function that calls `wrapper(original, *args, **kwargs)`."""

    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    for target in [targets] if isinstance(targets, str) else targets:
        if found := _find(target):
            owner, name = found
            setattr(owner, name, wrapped(getattr(owner, name)))


def _find(target: str) -> tuple[Any, str] | None:
    """Return the object that has a target, and the attribute's name. No module is imported for this."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    try:
        owner = functools.reduce(getattr, owners, sys.modules[module])
        getattr(owner, name)
    except (KeyError, AttributeError):
        debug("%s is not loaded or does not exist, so it is left as it is", target)
        return None
    return owner, name


# torch.distributed


def dcp_storage_info(shard: str, offset: int, length: int) -> object:
    """Return an item's location for `.metadata`. The class is part of torch's stored format, so it keeps its name."""
    return importlib.import_module("torch.distributed.checkpoint.filesystem")._StorageInfo(shard, offset, length)


def dcp_version() -> str | None:
    return getattr(importlib.import_module("torch.distributed.checkpoint.filesystem"), "CURRENT_DCP_VERSION", None)


DCP_PRIVATE_GLOBALS = frozenset(
    {
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
        ("torch.serialization", "_get_layout"),
    }
)


def dtensor_module() -> Any:
    """Return the module of `DTensor` if it has been imported, or else None. It was private until torch 2.5."""
    module = sys.modules.get("torch.distributed.tensor")
    return module if hasattr(module, "DTensor") else sys.modules.get("torch.distributed._tensor")


def default_store() -> Any:
    """Return the key-value store of the job's process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def store_host(store: Any) -> str | None:
    """Return the host that a store is connected to, if it is a `TCPStore` under any prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def gloo_backend(group: Any) -> object:
    return group._get_backend(torch.device("cpu"))


def process_group_timeout() -> timedelta:
    """Return the timeout of the job's default process group: the longest, if it has several backends."""
    world: Any = torch.distributed.group.WORLD
    try:
        timeout: timedelta = max(world._get_backend(device).options._timeout for device in world._device_types)
    except (AttributeError, RuntimeError, ValueError) as error:
        debug("using torch's default timeout, because the process group's cannot be read: %r", error)
        return torch.distributed.default_pg_timeout
    return timeout


def fsdp_parameters(model: torch.nn.Module) -> Iterator[tuple[torch.Tensor, Any]]:
    """Yield each parameter that FSDP2 shards, with the object in which FSDP2 keeps its unreduced gradient."""
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            try:
                state = module._get_fsdp_state()  # type: ignore[operator]
                groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
                yield from [(each.sharded_param, each) for group in groups if group for each in group.fsdp_params]
            except AttributeError as error:
                debug("gradients that FSDP2 has not reduced are not saved: %r", error)


def unreduced_gradient(fsdp_parameter: Any) -> torch.Tensor | None:
    """Return what has accumulated under `set_requires_gradient_sync(False)`."""
    gradient = getattr(fsdp_parameter, "unsharded_accumulated_grad", None)
    return getattr(getattr(fsdp_parameter, "_unsharded_param", None), "grad", None) if gradient is None else gradient


def set_unreduced_gradient(fsdp_parameter: Any, gradient: torch.Tensor | None) -> None:
    fsdp_parameter.unsharded_accumulated_grad = gradient
    if (unsharded := getattr(fsdp_parameter, "_unsharded_param", None)) is not None:
        unsharded.grad = None


# Tensors, modules and generators

COMPILED_MODULE = "_orig_mod"
WRAPPED_MODULES = frozenset({COMPILED_MODULE, "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
STATE_DICT_METADATA = "_metadata"


def write_count(tensor: torch.Tensor) -> int | None:
    """Return a number that changes with each in-place operation on `tensor`, or None if that is not known."""
    try:
        return int(getattr(tensor, "_local_tensor", tensor)._version)
    except (AttributeError, RuntimeError) as error:
        debug("cannot tell whether a gradient has changed, so it is saved: %r", error)
        return None


# The workers of torch's and torchdata's iterators. An iterator that failed to start lacks some of these attributes.


def active_workers(iterator: Any) -> list[Any]:
    """Return the worker processes that should be alive. A worker whose stream has ended is told to exit."""
    return list(itertools.compress(getattr(iterator, "_workers", ()), getattr(iterator, "_workers_status", ())))


def has_pin_memory_thread(iterator: Any) -> bool:
    return bool(getattr(iterator, "_pin_memory", False))


def is_shut_down(iterator: Any) -> bool:
    return bool(getattr(iterator, "_shutdown", True))


def replace_stop_event(iterator: Any, make_event: Callable[[Any, bool], object]) -> None:
    """Replace the event that stops the workers with `make_event(its semaphore, whether it is set)`."""
    if (semaphore := getattr(getattr(iterator, "_workers_done_event", None), "_flag", None)) is not None:
        iterator._workers_done_event = make_event(semaphore, is_shut_down(iterator))


# StatefulDataLoader


def is_supported_loader(value: object) -> bool:
    """Return whether `value` is a `StatefulDataLoader` whose private names are the known ones.

    Any other loader is saved through its own `state_dict` alone.
    """
    module = sys.modules.get(_TORCHDATA)
    if module is None or not isinstance(value, module.StatefulDataLoader):
        return False
    methods = (CREATE_ITERATOR, *START_SAMPLER, *LOAD_SAMPLER_POSITION, NEXT_INDICES, *STOP_WORKERS[:2])
    if all(map(_find, methods)) and {"_iterator", "next_iter_state", "_initial_iter_for_state_dict"} <= {*vars(value)}:
        return True
    debug("this version of torchdata is not known, so only the loader's own state_dict is saved")
    return False


def current_iterator(loader: Any) -> Any:
    return loader._iterator


def position_of(loader: Any) -> dict[str, Any]:
    """Return the loader's `state_dict()`, without starting it: that would draw from the job's generators."""
    return loader.state_dict() if loader._iterator is not None else loader.next_iter_state or {}


def drop_unused_iterator(loader: Any) -> Any:
    """Have the loader forget its iterator unless the job still holds it. Return the iterator if it does."""
    if loader._iterator is not None:
        reference, loader._iterator = weakref.ref(loader._iterator), None
        loader._iterator = reference()
        loader._initial_iter_for_state_dict = False
    return loader._iterator


def will_reuse_iterator(loader: Any) -> bool:
    return bool(loader.persistent_workers or loader._initial_iter_for_state_dict)


def move_to(loader: Any, iterator: Any, position: dict[str, Any]) -> None:
    """Start `iterator` again at `position`. Without one, start the iterator that the next `iter(loader)` returns.

    `load_state_dict` alone would leave an existing iterator where it is. This also works around three faults of
    torchdata 0.11, which are described below.
    """
    sampler_module = sys.modules["torchdata.stateful_dataloader.sampler"]
    is_distributed = isinstance(loader.sampler, sampler_module.StatefulDistributedSampler)
    batches = _main_state(position).get("_sampler_iter_state") or {}
    if is_distributed and {"sampler_state", "samples_yielded"} <= batches.keys():
        # Until an epoch's first batch, this sampler still reports where the previous epoch ended.
        batches["sampler_state"]["yielded"] = batches["samples_yielded"]
    if iterator is None:
        loader.load_state_dict(position)
        loader.state_dict()
        iterator = loader._iterator
    else:
        if loader.num_workers:
            iterator._shutdown_workers()
        iterator.__init__(loader, position)
        loader.next_iter_state = None
    # Batches that are read again to fast-forward a stream are counted twice, so the next restore would skip too many.
    if "_snapshot" in position:
        surplus = iterator._num_yielded - position["_snapshot"]["_snapshot_step"] - position["_steps_since_snapshot"]
        iterator._snapshot["_snapshot_step"] -= surplus
        iterator._num_yielded -= surplus
    else:
        iterator._num_yielded = position["_num_yielded"]
    if is_distributed and iterator._finished and not loader.num_workers:
        loader.sampler.next_yielded = None  # Otherwise the sampler skips the whole of the next epoch too.


def is_finished(position: dict[str, Any]) -> bool:
    return bool(position.get("_iterator_finished"))


def batches_sampled(position: dict[str, Any]) -> int:
    """Return how many batches of indices the sampler had given at `position`, leaving out the prefetched ones."""
    return int(_main_state(position).get("_sampler_iter_yielded", 0))


def without_sampler_position(main_state: dict[str, Any]) -> dict[str, Any]:
    """Return the argument of a `LOAD_SAMPLER_POSITION` method, changed so that it does not advance the sampler."""
    return main_state | {"_sampler_iter_state": None}


def start_sampler(iterator: Any) -> Iterator[Any]:
    iterator._sampler_iter = indices = iter(iterator._index_sampler)
    return indices  # type: ignore[no-any-return]


def order_source(iterator: Any) -> tuple[Any, Any]:
    """Return what decides the order of the data, a sampler or a stream in this process, and the iterator over it."""
    if isinstance(iterator._dataset, torch.utils.data.IterableDataset):
        return iterator._dataset, getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", None)
    indices = iterator._sampler_iter
    if hasattr(indices, "sampler_iter") and not hasattr(iterator._index_sampler, "state_dict"):
        return indices.sampler, indices.sampler_iter  # torchdata's BatchSampler only passes the state on.
    return iterator._index_sampler, indices


def _main_state(position: dict[str, Any]) -> dict[str, Any]:
    main: dict[str, Any] = position.get("_snapshot", {}).get("_main_snapshot", position)
    return main
