"""Which protection attaches to which module. Each is imported only when its module is, and can fail on its own."""

import re
import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

from torchward.findings.debug import debug
from torchward.guard import imports, open_hook, settings
from torchward.guard.imports import when_imported
from torchward.guard.safety import contained
from torchward.record import channel
from torchward.record.messages import notice
from torchward.storage import policy

OLDEST_TORCH = (2, 1)


@dataclass(frozen=True)
class Hook:
    """Once `module` is imported, the function `install` (under `torchward.guard`) is called with it."""

    module: str
    install: str
    protects: str


_FEEDER = "errors in a DataLoader's queue"
HOOKS = {
    "saves": (
        Hook("torch", "saves.entry_points.recover_files", "the recovery of interrupted saves"),
        Hook("torch", "saves.entry_points.guard_save", "torch.save"),
        Hook("torch", "saves.entry_points.guard_torchscript", "torch.jit.save"),
        Hook("torch.export", "saves.entry_points.guard_export", "torch.export.save"),
        Hook("torch.distributed.elastic.multiprocessing.api", "saves.torchrun.install", "a last save under torchrun"),
        Hook("torch._dynamo", "saves.entry_points.hide_from_compiler", "saves inside compiled functions"),
    ),
    "verify": (
        Hook("torch", "loads.check_failed_loads", "the check of a file that fails to load"),
        Hook("torch", "loads.verify_checksums", "the checksums of torch.load"),
        Hook("torch._dynamo", "loads.hide_from_compiler", "loads inside compiled functions"),
    ),
    "frameworks": (
        Hook("lightning.fabric.plugins.io.torch_io", "frameworks.lightning.install", "Lightning's checkpoints"),
        Hook("lightning_fabric.plugins.io.torch_io", "frameworks.lightning.install", "Lightning's checkpoints"),
        Hook("safetensors.torch", "frameworks.safetensors.install", "safetensors' files"),
        Hook("accelerate.accelerator", "frameworks.accelerate.install", "accelerate's checkpoints"),
        Hook("transformers.trainer", "frameworks.trainer.install", "Trainer's checkpoints"),
        Hook("transformers.modeling_utils", "frameworks.pretrained.guard_models", "save_pretrained"),
        Hook("peft.peft_model", "frameworks.pretrained.guard_adapters", "peft's save_pretrained"),
        Hook("transformers.tokenization_utils_base", "frameworks.pretrained.guard_tokenizers", "tokenizers' files"),
        Hook("torch.distributed.checkpoint.state_dict_saver", "frameworks.dcp.install", "distributed checkpoints"),
    ),
    "shm": (
        Hook("torch", "loaders.open_files.install", "the limit on open files"),
        Hook("torch", "loaders.shared_memory.install", "tensors in a small /dev/shm"),
        Hook("multiprocessing.synchronize", "loaders.semaphores.install", "semaphores in a full /dev/shm"),
        Hook("torch.utils.data._utils.worker", "loaders.feeder.guard_workers", _FEEDER),
        Hook("torchdata.stateful_dataloader.stateful_dataloader", "loaders.feeder.guard_workers", _FEEDER),
        Hook("torch.utils.data.dataloader", "loaders.feeder.guard_indices", _FEEDER),
    ),
    "workers": (Hook("torch.utils.data.dataloader", "loaders.workers.install", "dead DataLoader workers"),),
    "stacks": (
        Hook("torch", "stacks.install", "the stacks of dead and hung processes"),
        Hook("torch.utils.data._utils.signal_handling", "stacks.guard_workers", "the stacks of dead workers"),
        Hook("torch", "loaders.forks.install", "the record of unsafe forks"),
        Hook("torch.utils.data._utils.fetch", "loaders.samples.install", "the index of a failing sample"),
    ),
    "output": (
        Hook("torch", "printing.install", "the end of standard output in the report"),
        Hook("torch._dynamo", "printing.hide_from_compiler", "prints inside compiled functions"),
    ),
    "steps": (
        Hook("torch", "progress.reporter.install", "the watch on training steps"),
        Hook("torch.distributed.distributed_c10d", "progress.reporter.watch_ranks", "the watch on ranks"),
    ),
}

_active = False


def activate() -> None:
    global _active
    if not _active:
        policy.current()
        without = settings.turned_off()
        _active = True
        if "saves" not in without:
            open_hook.install(imports)
        when_imported("torch", partial(_start, without))


def _start(without: frozenset[str], torch: ModuleType) -> None:
    version = getattr(torch, "__version__", None)
    if version is None or not hasattr(torch, "_C"):
        return  # Something else of that name.
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        notice(f"This job is not protected: the guard needs torch {oldest} or later, and this is {version}.")
        return
    with contained("events"):
        channel.descriptor()  # Connecting tells `run` that this process is guarded.
    for protection, hooks in HOOKS.items():
        if protection not in without:
            for hook in hooks:
                when_imported(hook.module, partial(_install, hook))


def _install(hook: Hook, module: ModuleType) -> None:
    package = hook.module.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "")
    with contained(f"{hook.protects} ({f'{package} {version}'.strip()})"):
        home, _, function = hook.install.rpartition(".")
        getattr(import_module(f"torchward.guard.{home}"), function)(module)
        debug("protecting %s", hook.protects)
