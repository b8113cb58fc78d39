"""Tensors and arrays. A tensor is a view of a storage, so tensors that share memory still do after a resume."""

import ast
import ctypes
import mmap
import sys
from contextlib import suppress
from typing import Any

import torch

from torchward.checkpoint.state import values
from torchward.formats.zip.crc import crc32
from torchward.record import messages
from torchward.resume import internals
from torchward.resume.loops import sources
from torchward.resume.state.kind import MISSING, CannotRestore, Materials, ObjectKind, SavedObject, Slots

_CHUNK_BYTES = 64 << 20
_SMALLEST_UNREAD_MAP = 256 << 20
_LARGEST_INLINE_BYTES = 4096  # A record of its own costs more than that for each of a replay buffer's small arrays.


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (is_special or is_wrapper)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def memory_of(data: torch.Tensor) -> Any:
    """Return the memory of a contiguous CPU tensor as a buffer. The caller keeps the tensor alive."""
    return (ctypes.c_char * (data.numel() * data.element_size())).from_address(data.data_ptr() if data.numel() else 1)


def checksum(tensor: torch.Tensor) -> int:
    """Return the CRC of a tensor's values. `_version` would miss whatever is written through `.data`."""
    part = values.local_part(tensor)
    if part.is_meta or not part.numel():
        return 0
    part = part.int_repr() if part.is_quantized else part.resolve_conj().resolve_neg()
    if part.layout is not torch.strided:
        part = part.to_sparse_coo().coalesce()
        return checksum(part.indices()) ^ checksum(part.values())
    crc, flat = 0, part.contiguous().view(-1)
    for chunk in flat.split(_CHUNK_BYTES // part.element_size()):
        on_host = chunk.cpu()
        crc = crc32(memory_of(on_host), crc)
    return crc


def _is_in_file(address: int, size: int) -> bool:
    """Whether a large buffer is a shared map of a file on disk. Reading a data set of that kind could take hours."""
    if size >= _SMALLEST_UNREAD_MAP:
        with suppress(OSError), open("/proc/self/maps", "rb") as maps:
            for span, permissions, *_, path in (line.split(maxsplit=5) for line in maps):
                start, end = (int(each, 16) for each in span.split(b"-"))
                if start <= address < end:
                    is_memory = path.startswith((b"/dev/", b"/memfd:", b"/SYSV")) or not path.startswith(b"/")
                    return permissions.endswith(b"s") and not is_memory
    return False


def _device(name: str) -> torch.device:
    """A job may be resumed on a machine without its accelerator."""
    backend = getattr(torch, torch.device(name).type, None)
    return torch.device(name if backend is None or backend.is_available() else "cpu")


def _attributes(value: Any) -> Slots:
    return dict(getattr(value, "__dict__", ()))


def _users_hooks(tensor: torch.Tensor) -> Slots:
    """Return the gradient hooks, such as a pruning mask's. A library's hooks are left to the library."""
    slots: Slots = {}
    for name in internals.TENSOR_HOOKS:
        if (hooks := getattr(tensor, name)) is not None:
            modules = {getattr(getattr(each, "func", each), "__module__", None) for each in hooks.values()}
            slots |= (
                {name: hooks} if all(sources.is_users_module(sources.module_name(each)) for each in modules) else {}
            )
    return slots


class StorageKind(ObjectKind):
    is_data = True

    def fingerprint(self, value: Any) -> Any:
        is_file = value.device.type == "cpu" and _is_in_file(value.data_ptr(), value.nbytes())
        return value.nbytes() if is_file else checksum(as_bytes(value))

    def payload(self, value: Any, tensors: list[torch.Tensor]) -> Any:
        data = as_bytes(value)
        if data.is_meta:
            return "meta", data.numel(), b""
        if data.is_cpu and data.numel() <= _LARGEST_INLINE_BYTES:
            return "cpu", data.numel(), bytes(memory_of(data))
        tensors.append(data)
        return str(data.device), data.numel(), len(tensors) - 1

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return False  # A batch may be a view of the data set.

    def create(self, materials: Materials) -> Any:
        device, size, _ = materials.saved.payload
        return torch.UntypedStorage(size, device=_device(device))

    def load(self, value: Any, materials: Materials) -> None:
        _, size, data = materials.saved.payload
        if value.nbytes() <= 8 < size:  # A quantization observer starts with one value, and is resized in place.
            value.resize_(size)
        if value.nbytes() != size:
            raise CannotRestore(f"it had {size:,} bytes, and now has {value.nbytes():,}")
        if isinstance(data, int):
            as_bytes(value).copy_(as_bytes(materials.tensors[data].untyped_storage()))
        elif data:
            as_bytes(value).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))


class TensorKind(ObjectKind):
    """The autograd history is not saved. Snapshots follow a backward pass, which has normally used it up."""

    def slots(self, value: Any) -> Slots:
        layout = (str(value.dtype), value.storage_offset(), tuple(value.shape), value.stride())
        slots = {"": value.untyped_storage(), "()": repr(layout), **_attributes(value)}
        if value.is_leaf and (value.requires_grad or isinstance(value, torch.nn.Parameter)):
            slots |= {"requires_grad": value.requires_grad, "grad": value.grad} | _users_hooks(value)
        return slots | ({} if value.is_leaf else {"grad_fn": True})

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return bool(live.is_leaf and (is_fixed or ("grad" in saved.slots and live.requires_grad)))

    def create(self, materials: Materials) -> Any:
        kind = materials.find_type(materials.saved.type_name)
        empty = torch.empty(0, device="cpu")
        return empty if kind is torch.Tensor else empty.as_subclass(kind)

    def fill(self, value: Any, slots: Slots) -> None:
        attributes = dict(slots)
        storage, layout = attributes.pop(""), attributes.pop("()")
        requires_grad, gradient = attributes.pop("requires_grad", False), attributes.pop("grad", None)
        has_history, now = attributes.pop("grad_fn", False), self.slots(value)
        for name in attributes.keys() & internals.TENSOR_HOOKS:
            if (hooks := attributes.pop(name)) is not now.get(name):
                setattr(value, name, hooks)
        if storage is not now[""] or layout != now["()"]:
            dtype, *view = _parse_layout(layout)
            value.data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)
        vars(value).update(attributes)
        if value.is_leaf:
            value.requires_grad_(requires_grad)
            if gradient is not now.get("grad"):
                value.grad = gradient
            if has_history:
                with torch.enable_grad():
                    _LostHistory.apply(value, torch.empty(0, requires_grad=True))  # type: ignore[no-untyped-call]


class _LostHistory(torch.autograd.Function):
    """Stands in for a restored tensor's autograd history. Only a later backward pass shows whether that was needed."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[None, None]:
        messages.notice(
            "This backward pass reaches a tensor that was computed before the snapshot, which holds no autograd graph. "
            "That part of the gradient is missing, so from here on the job differs from an unbroken run.",
            "lost autograd graph",
        )
        return None, None


def _parse_layout(text: str) -> tuple[Any, ...]:
    dtype, *view = ast.literal_eval(text)
    return vars(torch)[dtype.removeprefix("torch.")], *view


class SpecialTensorKind(ObjectKind):
    """A sparse or quantized tensor, or one of a subclass, which is saved whole."""

    is_data = True

    def slots(self, value: Any) -> Slots:
        return {"grad": value.grad} if value.is_leaf and value.requires_grad else {}

    def fingerprint(self, value: Any) -> Any:
        return checksum(value)

    def payload(self, value: Any, tensors: list[torch.Tensor]) -> Any:
        tensors.append(values.local_part(value).clone())
        return len(tensors) - 1

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return "grad" in saved.slots

    def create(self, materials: Materials) -> Any:
        if materials.saved.type_name != ("torch", "Tensor"):
            raise CannotRestore("it is a tensor subclass that the set-up does not make")
        return materials.tensors[materials.saved.payload].clone()

    def fill(self, value: Any, slots: Slots) -> None:
        if "grad" in slots:
            value.grad = slots["grad"]

    def load(self, value: Any, materials: Materials) -> None:
        with torch.no_grad():
            value.copy_(materials.tensors[materials.saved.payload])


def _numpy() -> Any:
    return sys.modules["numpy"]


def _describe_dtype(array: Any) -> Any:
    return _numpy().lib.format.dtype_to_descr(array.dtype)


def _dtype(description: Any) -> Any:
    import numpy

    if (dtype := numpy.lib.format.descr_to_dtype(description)).hasobject:
        raise CannotRestore("an array of objects cannot be made from bytes")
    return dtype


def _flat_bytes(array: Any) -> Any:
    return _numpy().asarray(array).ravel(order="A").view("uint8")


def is_view_of_array(array: Any) -> bool:
    return isinstance(array.base, _numpy().ndarray) and bool(array.base.flags.forc) and not array.dtype.hasobject


def is_mapped_file(array: Any) -> bool:
    return isinstance(array.base, mmap.mmap) and getattr(array, "filename", None) is not None


class ArrayKind(ObjectKind):
    """A numpy array that is not a view of another."""

    is_data = True

    def fingerprint(self, value: Any) -> Any:
        if _is_in_file(value.__array_interface__["data"][0], value.nbytes):
            return value.nbytes
        return crc32(_flat_bytes(value), crc32(repr((value.shape, value.dtype.str)).encode()))

    def payload(self, value: Any, tensors: list[torch.Tensor]) -> Any:
        flat = _flat_bytes(value)
        if flat.size > _LARGEST_INLINE_BYTES:
            tensors.append(torch.from_numpy(flat if flat.flags.writeable and flat.base is value else flat.copy()))
        data = len(tensors) - 1 if flat.size > _LARGEST_INLINE_BYTES else flat.tobytes()
        return _describe_dtype(value), value.shape, "F" if _numpy().isfortran(value) else "C", data

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return is_fixed and live.base is None and (_describe_dtype(live), live.shape) == saved.payload[:2]

    def create(self, materials: Materials) -> Any:
        description, shape, order, _ = materials.saved.payload
        dtype = _dtype(description)
        return _numpy().empty(shape, dtype, order)

    def load(self, value: Any, materials: Materials) -> None:
        description, shape, order, data = materials.saved.payload
        if value.shape != shape:
            raise CannotRestore(f"its shape was {shape}, and is now {value.shape}")
        buffer = materials.tensors[data].numpy() if isinstance(data, int) else data
        value[...] = _numpy().ndarray(shape, _dtype(description), buffer, order=order)


class ArrayViewKind(ObjectKind):
    is_mutable = False

    def slots(self, value: Any) -> Slots:
        return {"base": value.base}

    def fingerprint(self, value: Any) -> Any:
        offset = value.__array_interface__["data"][0] - value.base.__array_interface__["data"][0]
        return _describe_dtype(value), value.shape, value.strides, offset if value.size else 0

    def is_fixed(self, key: Any) -> bool:
        return True

    def create(self, materials: Materials) -> Any:
        base, live = materials.slots()["base"], materials.live
        if base is MISSING:
            return MISSING
        if live is not MISSING and live.base is base and self.fingerprint(live) == materials.saved.payload:
            return live
        description, shape, strides, offset = materials.saved.payload
        return _numpy().ndarray(shape, _dtype(description), _flat_bytes(base), offset, strides)


class MappedArrayKind(ObjectKind):
    """A `numpy.memmap`. Its contents are those of a file, and may be far larger than memory."""

    is_mutable = False

    def fingerprint(self, value: Any) -> Any:
        mode = "r+" if value.mode == "w+" else value.mode
        order = "F" if _numpy().isfortran(value) else "C"
        return str(value.filename), _describe_dtype(value), mode, value.offset, value.shape, order

    def create(self, materials: Materials) -> Any:
        if materials.live is not MISSING and self.fingerprint(materials.live) == materials.saved.payload:
            return materials.live
        path, description, mode, *layout = materials.saved.payload
        dtype = _dtype(description)
        return _numpy().memmap(path, dtype, mode if mode in ("r+", "c") else "r", *layout)


class ObjectArrayKind(ObjectKind):
    def slots(self, value: Any) -> Slots:
        return dict(enumerate(value.flat))

    def fingerprint(self, value: Any) -> Any:
        return value.shape

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return is_fixed and bool(live.shape == saved.payload)

    def create(self, materials: Materials) -> Any:
        return _numpy().empty(materials.saved.payload, object)

    def fill(self, value: Any, slots: Slots) -> None:
        for index, item in slots.items():
            value[_numpy().unravel_index(index, value.shape)] = item


class ArrayScalarKind(ObjectKind):
    is_mutable = False

    def fingerprint(self, value: Any) -> Any:
        return _describe_dtype(value), value.tobytes()

    def create(self, materials: Materials) -> Any:
        description, data = materials.saved.payload
        dtype = _dtype(description)
        return _numpy().frombuffer(data, dtype)[0] if data else dtype.type()
