"""Containers, instances, functions and classes: the objects whose state Python code can see."""

import functools
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import torch

from torchward.checkpoint.state import rng
from torchward.resume import frames
from torchward.resume.loops import sources
from torchward.resume.loops.rewrite import MANAGER_PREFIX
from torchward.resume.state import generators
from torchward.resume.state.kind import MISSING, CannotRestore, Materials, ObjectKind, SavedObject, Slots, is_scalar

_TRANSPARENT = (object, dict, OrderedDict, defaultdict, list, deque, set, tuple, frozenset, SimpleNamespace)
IS_HEAP_TYPE, _IS_IMMUTABLE_TYPE = 1 << 9, 1 << 8

_LOWEST_ADDRESS = 1 << 32
_NAMED_FUNCTIONS = (
    *("torch.nn.functional", "torch._C._nn", "math"),
    *("torch.optim.lr_scheduler", "torch.optim.swa_utils", "transformers.optimization"),
    *(f"torchmetrics.{name}" for name in ("metric", "utilities.data", "utilities.distributed")),
    *(f"{name}.trainer.connectors.logger_connector.result" for name in ("lightning.pytorch", "pytorch_lightning")),
)
_METRIC_WRAPPERS = ("update", "compute", "_update_signature")


def type_name(kind: Any) -> tuple[str, str]:
    return sources.module_name(getattr(kind, "__module__", None)), str(getattr(kind, "__qualname__", ""))


def find_by_name(name: tuple[str, str]) -> Any:
    """Return a class or a function of a module that is already imported, or `MISSING`.

    It must be defined there. Otherwise a name such as `pathlib.os.system` would reach anything.
    """
    found = sys.modules.get(name[0], MISSING)
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part, MISSING)
    is_defined_there = type_name(found)[0] == name[0] and getattr(found, "__name__", None) == part
    return found if is_defined_there or not callable(found) else MISSING


@functools.cache
def builtin_base(kind: type) -> type | None:
    """Return the built-in type that a Python class extends, or None if it has state in C that cannot be seen."""
    for each in kind.__mro__:
        is_python = each.__flags__ & (IS_HEAP_TYPE | _IS_IMMUTABLE_TYPE) == IS_HEAP_TYPE
        methods = (vars(each).get("__new__"), vars(each).get("__init__"))
        is_in_c = not is_python or any(isinstance(one, BuiltinFunctionType | WrapperDescriptorType) for one in methods)
        if is_in_c and each.__module__ != "typing":
            return each if each in _TRANSPARENT else None
    return object


@functools.cache
def _members(kind: type) -> dict[str, Any]:
    """Return the descriptors of `__slots__`, and that of a defaultdict's factory."""
    owners = [each for each in kind.__mro__ if "__slots__" in vars(each) or each is defaultdict]
    return {name: one for each in owners for name, one in vars(each).items() if isinstance(one, MemberDescriptorType)}


def own_dict(value: Any) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return {} if attributes is value else attributes  # An attribute dict may be its own `__dict__`.


def attributes_of(value: Any) -> Slots:
    attributes = {name: each for name, each in own_dict(value).items() if type(name) is str}
    for name, member in _members(type(value)).items():  # type: ignore[arg-type]
        with suppress(AttributeError):
            attributes[name] = member.__get__(value)
    return attributes


def set_attributes(value: Any, slots: Slots) -> None:
    """This passes by `__setattr__`, so that frozen dataclasses and modules get exactly what they had."""
    own, members = own_dict(value), _members(type(value))  # type: ignore[arg-type]
    for name in [name for name in own if type(name) is str and name not in slots]:
        del own[name]
    for name, each in slots.items():
        if name in members:
            members[name].__set__(value, each)
        elif type(name) is str:
            own[name] = each


class InstanceKind(ObjectKind):
    """An instance of a Python class or a built-in container. A dict with objects or ids as keys is a list of pairs."""

    def slots(self, value: Any) -> Slots:
        base: Any = builtin_base(type(value))  # type: ignore[arg-type]
        if base in (object, SimpleNamespace):
            return attributes_of(value)
        if not issubclass(base, dict):
            items: Slots = dict(enumerate(base.__iter__(value)))
        elif all(is_scalar(key) and not may_be_address(key) for key in base.keys(value)):
            items = {(key,): each for key, each in base.items(value)}
        else:
            items = dict(enumerate(each for pair in base.items(value) for each in pair))
        return items if type(value) in (dict, list, tuple) else items | attributes_of(value)

    def fingerprint(self, value: Any) -> Any:
        return value.maxlen if isinstance(value, deque) else None

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return bool(self.fingerprint(live) == saved.payload)

    def create(self, materials: Materials) -> Any:
        kind = materials.find_type(materials.saved.type_name)
        if (base := builtin_base(kind)) is None:
            raise CannotRestore("its class is no longer a plain Python class")
        value = base.__new__(kind)  # type: ignore[call-overload]
        if base is deque:
            deque.__init__(value, (), materials.saved.payload)
        return value

    def fill(self, value: Any, slots: Slots) -> None:
        base: Any = builtin_base(type(value))  # type: ignore[arg-type]
        set_attributes(value, slots)
        if base not in (object, SimpleNamespace):
            items = [each for key, each in slots.items() if type(key) is int]
            pairs = [(key[0], each) for key, each in slots.items() if type(key) is tuple]
            set_items(
                value, base, [*pairs, *zip(items[::2], items[1::2], strict=True)] if issubclass(base, dict) else items
            )


def may_be_address(value: Any) -> bool:
    """An `id` or a `data_ptr` is another number in the resumed job."""
    return type(value) is int and value > _LOWEST_ADDRESS


class MetricKind(InstanceKind):
    """A torchmetrics `Metric`, as Lightning makes one for each logged value. It wraps its own methods in closures."""

    def slots(self, value: Any) -> Slots:
        return {name: each for name, each in vars(value).items() if name not in _METRIC_WRAPPERS}

    def fill(self, value: Any, slots: Slots) -> None:
        wrappers = {name: each for name, each in vars(value).items() if name in _METRIC_WRAPPERS}
        set_attributes(value, slots | wrappers)
        if not wrappers:
            sys.modules["torchmetrics.metric"].Metric.__setstate__(value, {})


def set_items(value: Any, base: Any, items: Any) -> None:
    if base is set and _edit_set(value, items := list(items)):
        return
    base.clear(value)
    if issubclass(base, dict):
        for key, each in items:
            base.__setitem__(value, key, each)
    else:
        (base.update if base is set else base.extend)(value, items)


def _edit_set(value: set[Any], items: list[Any]) -> bool:
    """A set's order depends on its past size. Return whether editing the live one has given the saved order."""
    if not all(map(is_scalar, items)):
        return False
    for each in set.difference(value, items):
        set.discard(value, each)
    set.update(value, items)
    return list(set.__iter__(value)) == items


class TupleKind(InstanceKind):
    is_mutable = False

    def is_fixed(self, key: Any) -> bool:
        return True

    def create(self, materials: Materials) -> Any:
        slots, live = materials.slots(), materials.live
        if live is not MISSING and same_slots(self.slots(live), slots):
            return live
        kind = materials.find_type(materials.saved.type_name)
        items = [None if each is MISSING else each for key, each in slots.items() if type(key) is int]
        base: Any = tuple if issubclass(kind, tuple) else frozenset
        value = base.__new__(kind, items)
        set_attributes(value, slots)
        return value


def same_slots(one: Slots, other: Slots) -> bool:
    return list(one) == list(other) and all(
        each is other[key] or (is_scalar(each) and type(each) is type(other[key]) and each == other[key])
        for key, each in one.items()
    )


class TextKind(ObjectKind):
    """A long string. The baseline must not keep it alive."""

    is_mutable = False

    def fingerprint(self, value: Any) -> Any:
        return hash(value)

    def payload(self, value: Any, _: list[torch.Tensor], /) -> Any:
        return value

    def create(self, materials: Materials) -> Any:
        return materials.saved.payload


class VariablesKind(ObjectKind):
    """The variables of a running function or of a module."""

    def slots(self, value: Any) -> Slots:
        variables = value if isinstance(value, dict) else frames.read(value)
        slots = {name: each for name, each in variables.items() if not _is_definition(name, each)}
        return slots | {name: _state_of_manager(slots[name]) for name in slots if name.startswith(MANAGER_PREFIX)}

    def fill(self, value: Any, slots: Slots) -> None:
        if isinstance(value, dict):
            for name in self.slots(value).keys() - slots.keys():
                del value[name]
            value.update(slots)
        else:
            frames.write(value, slots)


def _state_of_manager(manager: Any) -> Any:
    """Return what holds the state of an open `with` block. Libraries' blocks are left as catching up enters them."""
    held = own_dict(manager).get("gen", manager) if type(manager).__module__ == "contextlib" else manager
    if type(held) is GeneratorType:
        return held if held.gi_code.co_filename in sources.files or held.gi_code.co_name == "fork_rng" else None
    return held if sources.is_users_module(type_name(type(held))[0]) else None


def _is_definition(name: object, value: object) -> bool:
    return type(name) is not str or (name[:2] == name[-2:] == "__") or isinstance(value, type(sys))


class AttributeKind(ObjectKind):
    """An object of which only one attribute is state."""

    attribute = ""

    def slots(self, value: Any) -> Slots:
        try:
            return {self.attribute: getattr(value, self.attribute)}
        except (AttributeError, ValueError):
            return {}

    def create(self, materials: Materials) -> Any:
        return MISSING

    def fill(self, value: Any, slots: Slots) -> None:
        if self.attribute in slots:
            setattr(value, self.attribute, slots[self.attribute])


class LoopKind(AttributeKind):
    attribute = "iterator"


class ProgressBarKind(AttributeKind):
    attribute = "n"


class CellKind(AttributeKind):
    attribute = "cell_contents"

    def create(self, materials: Materials) -> Any:
        return CellType()


class UserClassKind(ObjectKind):
    def slots(self, value: Any) -> Slots:
        members = {name: getattr(each, "__func__", each) for name, each in vars(value).items()}
        slots = {
            name: each
            for name, each in members.items()
            if isinstance(each, FunctionType) or not (_is_definition(name, each) or name == "_abc_impl")
        }
        return slots | {index: base for index, base in enumerate(value.__bases__) if base is not object}

    def fingerprint(self, value: Any) -> Any:
        return type_name(value)

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return bool(type_name(live) == saved.payload)

    def create(self, materials: Materials) -> Any:
        return materials.find_type(materials.saved.payload)

    def fill(self, value: Any, slots: Slots) -> None:
        now = self.slots(value)
        for name, each in slots.items():
            kind = type(vars(value).get(name))
            is_descriptor = hasattr(kind, "__get__") and kind is not FunctionType
            if not (is_descriptor or type(name) is int) and now.get(name, MISSING) is not each:
                type.__setattr__(value, name, each)


class FunctionKind(ObjectKind):
    """A Python function, for the state in its closure, its default arguments and its attributes."""

    def slots(self, value: Any) -> Slots:
        slots: Slots = dict(enumerate(value.__closure__ or ())) | vars(value)
        return slots | {name: each for name in ("__defaults__", "__kwdefaults__") if (each := getattr(value, name))}

    def fingerprint(self, value: Any) -> Any:
        code = value.__code__
        file = sources.files.get(code.co_filename)
        namesakes = [each for each in sources.code_objects(file.code) if each.co_name == code.co_name] if file else []
        number = namesakes.index(code) if code in namesakes else None
        return type_name(value), file and file.name, code.co_name, number

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return bool(self.fingerprint(live) == saved.payload)

    def create(self, materials: Materials) -> Any:
        name, file_name, code_name, number = materials.saved.payload
        file = next((each for each in sources.files.values() if each.name == file_name), None)
        namespace = next((each for names, each in sources.namespaces.items() if names[0] == file_name), None)
        if file is None or namespace is None or number is None:
            if name[0] in _NAMED_FUNCTIONS and callable(found := find_by_name(name)):
                return getattr(found, "__func__", found)
            if code_name == "wrapper" and name[0].startswith("torch.optim"):
                return MISSING  # A scheduler wraps `optimizer.step` only to warn about the order of the calls.
            raise CannotRestore("it is a library's function that the script does not reach on its way to this position")
        code = [each for each in sources.code_objects(file.code) if each.co_name == code_name][number]
        cells = tuple(each for key, each in materials.slots().items() if type(key) is int)
        return FunctionType(code, namespace, closure=cells)

    def fill(self, value: Any, slots: Slots) -> None:
        for name, each in slots.items():
            if type(name) is str:
                setattr(value, name, each)


class MethodKind(ObjectKind):
    is_mutable = False

    def slots(self, value: Any) -> Slots:
        name = getattr(value.__func__, "__name__", "")
        is_inherited = getattr(type(value.__self__), name, None) is value.__func__
        return {"self": value.__self__, "function": name if is_inherited else value.__func__}

    def create(self, materials: Materials) -> Any:
        slots = materials.slots()
        if any(each is MISSING for each in slots.values()):
            return MISSING
        owner, function = slots["self"], slots["function"]
        return MethodType(getattr(type(owner), function) if isinstance(function, str) else function, owner)


class WeakReferenceKind(ObjectKind):
    is_mutable = False

    def slots(self, value: Any) -> Slots:
        return {"target": value()}

    def create(self, materials: Materials) -> Any:
        target, live = materials.slots()["target"], materials.live
        if target is MISSING or (live is not MISSING and live() is target):
            return live
        return weakref.ref(set() if target is None else target)


class RandomGeneratorKind(ObjectKind):
    """The state of a numpy `Generator` leaves out how many children it has spawned."""

    def slots(self, value: Any) -> Slots:
        seeds = getattr(getattr(value, "bit_generator", None), "seed_seq", None)
        return {"children": seeds.n_children_spawned} if seeds is not None else {}

    def fill(self, value: Any, slots: Slots) -> None:
        if (missing := slots.get("children", 0) - self.slots(value).get("children", 0)) > 0:
            value.bit_generator.seed_seq.spawn(missing)

    def fingerprint(self, value: Any) -> Any:
        return str(value.device) if isinstance(value, torch.Generator) else None, generators.pack(rng.capture(value))

    def create(self, materials: Materials) -> Any:
        return generators.create(materials.find_type(materials.saved.type_name), *materials.saved.payload)

    def load(self, value: Any, materials: Materials) -> None:
        rng.restore(value, generators.unpack(materials.saved.payload[1]))
