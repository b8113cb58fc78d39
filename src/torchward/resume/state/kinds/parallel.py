"""Models that span ranks: `DistributedDataParallel`, FSDP2 and their `DTensor`s. Each rank saves its own part."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchward.checkpoint import internals as checkpoint_internals
from torchward.checkpoint.internals import dtensor_module
from torchward.checkpoint.state import values
from torchward.findings.debug import debug
from torchward.resume import internals
from torchward.resume.state.kind import CannotRestore, Materials, SavedObject, Slots
from torchward.resume.state.kinds import objects, tensors

# These keep weights or optimizer state in flat buffers that they free and refill, or in compiled code.
_UNSUPPORTED = {
    "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel": "FSDP1 (use `fully_shard`)",
    "deepspeed.runtime.engine:DeepSpeedEngine": "DeepSpeed",
}

_unsupported_in_use: list[str] = []
_ddp_models: list[weakref.ref[Any]] = []
_meshes: dict[str, Any] = {}
_placements: dict[str, Any] = {}


def install(when_imported: Callable[..., None]) -> None:
    def start_ddp(start: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        start(model, *args, **kwargs)
        _ddp_models.append(weakref.ref(model))

    def notice_use(target: str, name: str) -> None:
        def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            _unsupported_in_use.append(name)
            original(*args, **kwargs)

        when_imported(target.partition(":")[0], lambda _: checkpoint_internals.wrap(f"{target}.__init__", start))

    checkpoint_internals.wrap(internals.START_DDP, start_ddp)
    for target, name in _UNSUPPORTED.items():
        notice_use(target, name)


def unsupported() -> str | None:
    """Return why this job's model cannot be saved, if it cannot."""
    return next((f"a snapshot cannot hold the state of {name}" for name in _unsupported_in_use), None)


def reshard() -> None:
    """After a forward pass without a backward pass, an FSDP2 module may hold gathered copies of its parameters."""
    if not has_unreduced_gradients():
        for module in internals.fsdp_modules():
            module.reshard()


def has_unreduced_gradients() -> bool:
    """Whether FSDP2 is accumulating gradients of its own. A snapshot waits until it has reduced them."""
    modules = internals.fsdp_modules()
    inner = {id(each) for module in modules for each in module.modules() if each is not module}
    found = (
        each for root in modules if id(root) not in inner for _, each in checkpoint_internals.fsdp_parameters(root)
    )
    return any(map(internals.has_unreduced_gradient, found))


def capture_buckets() -> list[list[int]]:
    return [internals.bucket_order(model) for model in _live_ddp_models()]


def restore_buckets(orders: list[list[int]]) -> None:
    """DDP lays out its buckets anew after its first step. With three ranks or more, that changes how sums round."""
    for model, order in zip(_live_ddp_models()[::-1], orders[::-1], strict=False):
        if order and not (model.static_graph or model.find_unused_parameters):
            try:
                internals.rebuild_buckets(model, order)
            except (AttributeError, IndexError) as error:
                debug("the first replayed step may round differently, with DDP's first buckets: %r", error)


def _live_ddp_models() -> list[Any]:
    return [model for reference in _ddp_models if (model := reference()) is not None]


class ParallelModuleKind(objects.InstanceKind):
    """A module under DDP or FSDP2. What they have set up for this process must stay as it is."""

    def slots(self, value: Any) -> Slots:
        return {name: each for name, each in vars(value).items() if internals.is_state_of_parallel(value, name)}

    def create(self, materials: Materials) -> Any:
        raise CannotRestore("it is a DDP or FSDP2 module that the script does not create on its way to this position")

    def fill(self, value: Any, slots: Slots) -> None:
        kept = {name: each for name, each in vars(value).items() if not internals.is_state_of_parallel(value, name)}
        super().fill(value, kept | slots)


class ShardedTensorKind(tensors.SpecialTensorKind):
    """A `DTensor`. A new one, such as an optimizer's moment, gets the device mesh of one that the set-up has made."""

    def fingerprint(self, value: Any) -> Any:
        return tensors.checksum(value), self._layout(value)

    def payload(self, value: Any, saved: list[torch.Tensor]) -> Any:
        saved.append(values.local_part(value))
        return len(saved) - 1, self._layout(value)

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return (is_fixed or "grad" in saved.slots) and bool(self._layout(live) == saved.payload[1])

    def create(self, materials: Materials) -> Any:
        index, (mesh, placements, shape, stride, device) = materials.saved.payload
        module = dtensor_module()
        known = {repr(each): each for each in (module.Replicate(), *map(module.Shard, range(len(shape))))} | _placements
        if mesh not in _meshes or not known.keys() >= set(placements):
            raise CannotRestore("it is a DTensor with a layout that the set-up does not use")
        part = materials.tensors[index].to(_meshes[mesh].device_type if device != "cpu" else device, copy=True)
        layout = _meshes[mesh], [known[each] for each in placements]
        value = module.DTensor.from_local(part, *layout, run_check=False, shape=torch.Size(shape), stride=stride)
        return value if device != "cpu" else value.cpu()  # `from_local` moves it, though FSDP2 may offload.

    def fill(self, value: Any, slots: Slots) -> None:
        value.requires_grad_("grad" in slots)
        super().fill(value, slots)

    def load(self, value: Any, materials: Materials) -> None:
        if (part := values.local_part(value)).numel():
            part.copy_(materials.tensors[materials.saved.payload[0]])

    def _layout(self, value: Any) -> tuple[Any, ...]:
        mesh = value.device_mesh
        _meshes[name := f"{mesh.mesh.tolist()} {mesh.mesh_dim_names}"] = mesh
        _placements.update({repr(each): each for each in value.placements})
        device = values.local_part(value).device.type
        return name, tuple(map(repr, value.placements)), tuple(value.shape), value.stride(), device
