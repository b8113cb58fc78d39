"""The wrappers around torch's three ways to save. What they call is imported by the first save, not at start-up."""

import functools
import io
from collections.abc import Callable
from typing import Any

from torchward.guard.safety import Unsupported, contained, require_parameters


def guard_save(torch: Any) -> None:
    stock = torch.serialization.save
    require_parameters(stock, "obj", "f")
    if torch.save is not stock or stock.__globals__ is not vars(torch.serialization):
        raise Unsupported("another library has replaced it")

    @functools.wraps(stock)
    def save(obj: object, f: Any, *args: Any, **options: Any) -> None:
        guarded = None
        if type(f) is not io.BytesIO:
            with contained("torch.save"):
                from torchward.guard.saves.torch_save import prepare

                guarded = prepare(stock, obj, f, args, options)
        return stock(obj, f, *args, **options) if guarded is None else guarded()

    torch.save = torch.serialization.save = save


def guard_torchscript(torch: Any) -> None:
    """`torch.jit.save` and each module's own `save` end in these."""
    for compiled in (torch._C.ScriptModule, torch._C.ScriptFunction):
        compiled.save = _guarded_script_save(compiled.save)


def _guarded_script_save(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def save(self: Any, filename: Any, *args: Any, **options: Any) -> None:
        guarded = None
        with contained("torch.jit.save"):
            from torchward.guard.saves.torch_programs import prepare_script

            guarded = prepare_script(stock, self, filename, args, options)
        return stock(self, filename, *args, **options) if guarded is None else guarded()

    return save


def guard_export(export: Any) -> None:
    stock = export.save
    require_parameters(stock, "ep", "f")

    @functools.wraps(stock)
    def save(ep: object, f: Any, **options: Any) -> None:
        guarded = None
        with contained("torch.export.save"):
            from torchward.guard.saves.torch_programs import prepare_export

            guarded = prepare_export(lambda destination: stock(ep, destination, **options), f)
        return stock(ep, f, **options) if guarded is None else guarded()

    export.save = save
