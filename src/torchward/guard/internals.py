"""The private torch names that the guard uses. Tested on torch 2.9 to 2.14.

Each use runs inside `safety.contained`, so on a torch without the name the job loses that one protection and is told.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchward.findings.debug import debug
from torchward.guard.safety import require_parameters

Wrap = Callable[[Any], Any]
"""Takes one of torch's functions, and returns its replacement."""


def register_like_builtin(torch: Any, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Let TorchScript compile calls to `replacement`. It knows functions such as `torch.save` by their identity."""
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, operator)


def script_types(torch: Any) -> tuple[Any, ...]:
    """Return the C++ types in whose `save` method `torch.jit.save` and `ScriptModule.save` end."""
    return torch._C.ScriptModule, torch._C.ScriptFunction


def inner_folder_name(torch: Any, path: str) -> str:
    """Write an empty archive to `path`, and return the name that torch gives the folder inside it."""
    writer = torch._C.PyTorchFileWriter(path)
    writer.write_end_of_file()
    return str(writer.archive_name())


DCP_SAVE = "_save_state_dict"
"""The function of `torch.distributed.checkpoint.state_dict_saver` in which every save ends."""


def dcp_item_size(filesystem: Any) -> Callable[[Any], int]:
    """Return the function that gives the size of a `WriteItem` that holds a tensor."""
    return filesystem._item_size  # type: ignore[no-any-return]


def default_store(distributed: Any) -> Any:
    return distributed.distributed_c10d._get_default_store()


def collective_timeout() -> float | None:
    """Return how many seconds the other ranks wait in a collective. None if there are none, or torch does not tell."""
    try:
        group = sys.modules["torch.distributed"].group.WORLD
        timeouts = [group._get_backend(device).options._timeout.total_seconds() for device in group._device_types]
        return float(min(timeouts)) if group.size() > 1 else None
    except (KeyError, AttributeError, RuntimeError, ValueError) as error:
        debug("the process group's timeout is unknown: %r", error)
        return None


def is_cuda_started(modules: Mapping[str, Any]) -> bool:
    """Read torch's flag directly. `torch.cuda.is_initialized` is false in a forked child, where CUDA is unusable."""
    return bool(getattr(modules.get("torch.cuda"), "__dict__", {}).get("_initialized"))


# DataLoaders


def worker_loop(worker: Any) -> Any:
    """Return the function that a DataLoader worker runs, from the module of torch or torchdata that holds it."""
    return worker._worker_loop


def wrap_worker_loop(worker: Any, wrap: Wrap) -> None:
    require_parameters(worker._worker_loop, "dataset_kind", ..., "index_queue", "data_queue")
    worker._worker_loop = wrap(worker._worker_loop)


def wrap_worker_signal_setup(signal_handling: Any, wrap: Wrap) -> None:
    signal_handling._set_worker_signal_handlers = wrap(signal_handling._set_worker_signal_handlers)


def wrap_epoch_start(dataloader: Any, wrap: Wrap) -> None:
    """Wrap the method in which a DataLoader's iterator sends its workers the first indices of an epoch."""
    iterator = dataloader._MultiProcessingDataLoaderIter
    iterator._reset = wrap(iterator._reset)


def loader_queues(iterator: Any) -> tuple[list[Any], Any]:
    """Return the queues that take indices to the workers, and the one that brings batches back."""
    return iterator._index_queues, iterator._worker_result_queue


def wrapped_exception(where: str) -> Any:
    """Return the exception that is being handled, in the form that a DataLoader raises in the training loop."""
    return sys.modules["torch._utils"].ExceptionWrapper(where=where)


def map_fetcher_class(fetch: Any) -> Any:
    """Return the class whose `fetch` method loads one batch from a map-style dataset."""
    return fetch._MapDatasetFetcher


# Shared memory


def wrap_new_shared(storage_type: Any, wrap: Wrap) -> None:
    """Wrap the class method that allocates a storage in shared memory."""
    storage_type._new_shared = classmethod(wrap(storage_type._new_shared.__func__))


def storage_in_file(torch: Any, fd: int, size: int) -> Any:
    """Return a shared storage that maps the file `fd`. It keeps a descriptor of its own."""
    return torch.UntypedStorage._new_shared_fd_cpu(fd, size)


def shared_descriptor(storage: Any) -> int:
    """Return the descriptor of a shared storage's file. If it has none, this is negative or raises `RuntimeError`."""
    return int(storage._get_shared_fd())


def memory_swapper(torch: Any) -> Callable[[Any, Any], object] | None:
    """Return the function that exchanges the memory of two storages. torch 2.9 and older have none."""
    return getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


def with_sharing_lock(torch: Any, function: Callable[[Any], None]) -> Any:
    """Make `function(storage)` hold the lock that torch takes while it moves that storage to shared memory."""
    return torch.storage._share_memory_lock_protected(function)
