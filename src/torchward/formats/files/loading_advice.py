"""Say what a healthy file needs in order to load: the right function, `map_location`, and globals to allow."""

import re
from collections.abc import Iterator

from torchward.findings import Finding, Fix
from torchward.formats.damage import warning
from torchward.formats.pickle.objects import Global, Pickle
from torchward.formats.result import listing

# What torch 2.14's `weights_only` unpickler allows by default. A test compares this with the installed torch.
_ALLOWED = re.compile(
    r"""_codecs\.encode | builtins\.(bytearray|complex|set) | collections\.(Counter|OrderedDict)
    | torch\.(Size|Tensor|device|nn\.parameter\.Parameter|serialization\._get_layout|_tensor\._rebuild_from_type_v2)
    | torch\.storage\.(Typed|Untyped)Storage
    | torch\.(cuda\.)?(sparse\.)?(BFloat16|Bool|Byte|Char|Double|Float|Half|Int|Long|Short)(Tensor|Storage)
    | torch\.(cuda\.)?(Complex(Double|Float)|QInt(8|32)|QUInt(8|2x4|4x2))Storage
    | torch\.(bool|(b?float|b?complex|q?u?int|bits)\d\w*|per_(tensor|channel)_\w+)
    | torch\._utils\._rebuild_(
        tensor(_v[23])? | parameter(_with_state)? | qtensor | (sparse|nested)_tensor | meta_tensor_no_storage
        | wrapper_subclass | device_tensor_from_(cpu_tensor|numpy)
    )""",
    re.VERBOSE,
)
_ALLOWED_ONCE_IMPORTED = {
    "torch.distributed.tensor": (
        "torch.distributed.tensor.",
        "torch.distributed.device_mesh.",
        "torch.distributed._mesh",
    ),
    "torch.nested, torch._dynamo": ("torch.nested._internal.", "torch._dynamo.decorators."),
}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_PYTHON_2_BUILTINS = {"xrange": "range", "unicode": "str", "long": "int"}
_NEVER_ALLOWED = r"(os|posix|nt|sys|subprocess)\.|builtins\.(eval|exec|__import__)"


def refused_globals(names: frozenset[Global]) -> list[str]:
    """Return the full names of the globals that `weights_only` does not allow."""
    return sorted({name for name in map(_full_name, names) if not _ALLOWED.fullmatch(name)})


def advise_on_pickle(path: str, pickle: Pickle) -> Iterator[Finding]:
    """Yield the warnings for a file that `torch.load` reads."""
    yield from advise_on_devices(path, pickle, "torch.load")
    refused = refused_globals(pickle.globals)
    if not refused and not pickle.opcodes_beyond_torch:
        return
    unsafe = Fix("If you trust its author, let it run code.", f"torch.load({path!r}, weights_only=False)")
    details = [f"globals that it refuses: {listing(refused, most=50)}"] if refused else []
    fixes = [unsafe]
    if dangerous := [name for name in refused if re.match(_NEVER_ALLOWED, name)]:
        fixes = [Fix(f"Do not load it unless you know why it needs {listing(dangerous)}: that can run any command.")]
    elif pickle.opcodes_beyond_torch:
        details.append(f"it is pickled with opcodes that weights_only does not read (protocol {pickle.protocol})")
    elif allow := _allow(refused):
        fixes.insert(0, allow)
    summary = f"torch.load refuses {path} under weights_only, its default since torch 2.6."
    yield warning("weights-only-blocked", summary, details=details, fixes=fixes)
    if own := [name for name in refused if name.startswith("__main__.")]:
        fix = Fix("Define or import them, under those names, in the script that loads it.")
        yield warning("missing-class", f"{path} needs {listing(own)}, from the script that saved it.", fixes=[fix])


def advise_on_devices(path: str, pickle: Pickle, loader: str) -> Iterator[Finding]:
    if devices := sorted({storage.location for storage in pickle.storages.values()} - {"cpu", "meta"}):
        fix = Fix("On a machine without that device, map them.", f'{loader}({path!r}, map_location="cpu")')
        yield warning("device-unavailable", f"{path} holds tensors that load onto {listing(devices)}.", fixes=[fix])


def wrong_loader(path: str, what: str, call: str) -> Finding:
    return warning("wrong-loader", f"{path} is {what}.", fixes=[Fix("Load it this way.", call)])


def _full_name(name: Global) -> str:
    if name.module == "__builtin__":
        return f"builtins.{_PYTHON_2_BUILTINS.get(name.name, name.name)}"
    return f"{_PYTHON_2_MODULES.get(name.module, name.module)}.{name.name}"


def _allow(refused: list[str]) -> Fix | None:
    for modules, prefixes in _ALLOWED_ONCE_IMPORTED.items():
        if all(name.startswith(prefixes) for name in refused):
            return Fix("Import what allows them, before you load it.", f"import {modules}")
    if not all(part.isidentifier() for name in refused for part in name.split(".")):
        return None  # The names come from the file, and must not put code into a command that is meant to be pasted.
    if any(name.startswith("numpy.") for name in refused):
        return Fix("If they are what you expect, give them and their dtypes' classes to add_safe_globals.")
    names = ", ".join(name.removeprefix("__main__.").removeprefix("builtins.") for name in refused)
    return Fix(
        "If they are what you expect, import and allow them.", f"torch.serialization.add_safe_globals([{names}])"
    )
