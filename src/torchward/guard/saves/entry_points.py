"""The wrappers around torch's three ways to save. What they call is imported by the first save, not at start-up."""

import functools
import io
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torchward.guard.safety import Unsupported, contained, require_parameters


def guard_save(torch: Any) -> None:
    stock = torch.serialization.save
    require_parameters(stock, "obj", "f")
    if torch.save is not stock or stock.__globals__ is not vars(torch.serialization):
        raise Unsupported("another library has replaced it")

    @functools.wraps(stock)
    def save(obj: object, f: Any, *args: Any, **options: Any) -> None:
        if type(f) is io.BytesIO:
            stock(obj, f, *args, **options)
        else:
            _uncompiled("torch.save", "torch_save.prepare", stock, obj, f, args, options)

    if operator := torch.jit._builtins._find_builtin(stock):  # TorchScript knows `torch.save` by its identity.
        torch.jit._builtins._register_builtin(save, operator)
    torch.save = torch.serialization.save = save


def guard_torchscript(torch: Any) -> None:
    """`torch.jit.save` and each module's own `save` end in these."""
    for compiled in (torch._C.ScriptModule, torch._C.ScriptFunction):
        compiled.save = _guarded_script_save(compiled.save)


def _guarded_script_save(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def save(self: object, filename: object, *args: Any, **options: Any) -> None:
        _uncompiled("torch.jit.save", "torch_programs.prepare_script", stock, self, filename, args, options)

    return save


def guard_export(export: Any) -> None:
    stock = export.save
    require_parameters(stock, "ep", "f")

    @functools.wraps(stock)
    def save(ep: object, f: object, *args: Any, **options: Any) -> None:
        _uncompiled("torch.export.save", "torch_programs.prepare_export", stock, ep, f, args, options)

    export.save = save


def hide_from_compiler(dynamo: Any) -> None:
    """A save inside a compiled function would otherwise have the guard itself traced, with warnings."""
    global _uncompiled
    _uncompiled = dynamo.disable(_save)


def _save(
    writer: str, preparer: str, stock: Callable[..., None], saved: object, f: object, args: Any, options: Any
) -> None:
    """`preparer` names a function that returns the guarded save, not yet begun, or None to leave it to torch."""
    guarded = None
    with contained(writer):
        guarded = _find(preparer)(stock, saved, f, args, options)
    if guarded is None:
        stock(saved, f, *args, **options)
    else:
        guarded()


@functools.cache
def _find(preparer: str) -> Any:
    module, function = preparer.split(".")
    return getattr(import_module(f"torchward.guard.saves.{module}"), function)


_uncompiled = _save
