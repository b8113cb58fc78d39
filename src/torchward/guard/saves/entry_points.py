"""The wrappers around torch's three ways to save. What they call is imported by the first save, not at start-up."""

import functools
import io
from collections.abc import Callable
from typing import Any

from torchward.guard import internals
from torchward.guard.imports import import_uninterrupted
from torchward.guard.safety import Unsupported, contained, require_parameters
from torchward.record.messages import notice
from torchward.storage import journal


def recover_files(torch: Any) -> None:
    """A job may be restarted by something other than `run`, such as `torchrun` or a shell loop."""
    if journal.has_entries():
        from torchward.guard.recovery import recover

        for sentence in recover():
            notice(sentence)


def guard_save(torch: Any) -> None:
    original = torch.serialization.save
    require_parameters(original, "obj", "f")
    if torch.save is not original or original.__globals__ is not vars(torch.serialization):
        raise Unsupported("another library has replaced it")

    @functools.wraps(original)
    def save(obj: object, f: Any, *args: Any, **options: Any) -> None:
        if type(f) is io.BytesIO:
            original(obj, f, *args, **options)
        else:
            _uncompiled("torch.save", "torch_save.prepare", original, obj, f, args, options)

    internals.register_like_builtin(torch, original, save)
    torch.save = torch.serialization.save = save


def guard_torchscript(torch: Any) -> None:
    for compiled in internals.script_types(torch):
        compiled.save = _guarded_script_save(compiled.save)


def _guarded_script_save(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def save(self: object, filename: object, *args: Any, **options: Any) -> None:
        _uncompiled("torch.jit.save", "torch_programs.prepare_script", original, self, filename, args, options)

    return save


def guard_export(export: Any) -> None:
    original = export.save
    require_parameters(original, "ep", "f")

    @functools.wraps(original)
    def save(ep: object, f: object, *args: Any, **options: Any) -> None:
        _uncompiled("torch.export.save", "torch_programs.prepare_export", original, ep, f, args, options)

    export.save = save


def hide_from_compiler(dynamo: Any) -> None:
    """A save inside a compiled function would otherwise have the guard itself traced, with warnings."""
    global _uncompiled
    _uncompiled = dynamo.disable(_save)


def _save(
    writer: str, preparer: str, original: Callable[..., None], saved: object, f: object, args: Any, options: Any
) -> None:
    """Save with protection. `preparer` names a function that returns the save to call, or None to leave it to torch."""
    guarded = None
    with contained(writer):
        guarded = _find(preparer)(original, saved, f, args, options)
    if guarded is None:
        original(saved, f, *args, **options)
    else:
        guarded()


@functools.cache
def _find(preparer: str) -> Any:
    module, function = preparer.split(".")
    return getattr(import_uninterrupted(f"torchward.guard.saves.{module}"), function)


_uncompiled = _save
