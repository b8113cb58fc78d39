"""Work out from a traceback what the program was doing: loading, saving, reading a sample and so on."""

import re
from collections.abc import Iterator, Sequence

from torchward.causes import signs
from torchward.causes.signs import Fact, FrameFact
from torchward.diagnosis.events import Frame
from torchward.diagnosis.parse.frames import user_frame
from torchward.findings.patterns import lazy_compile

_INNERMOST = 4

_TORCH_LOADS = lazy_compile(
    r"torch/(jit/_)?serialization\.py:\S*(load|_reader|_is_zipfile|find_class|restore_location|_deserialize)"
    r"|_weights_only_unpickler|safetensors/\w+\.py:load|state_dict_loader\.py|:read_metadata|:load_from_json"
    r"|:load_torch_file|torch/export/\S*:load|torchward/\S*:load\b"
)
_UNPICKLER = lazy_compile(r"_weights_only_unpickler\.py|torch/serialization\.py:(_legacy_load|_load)$")
_LOAD_CALL = lazy_compile(r"\b(?:torch|jit|th|T|dcp)\.load\(|\bload_file\(|\bsafe_open\(|\bf\.get_tensor\(")
_UNPICKLE_CALL = lazy_compile(r"(?:pickle|pkl|joblib|dill|np|numpy|onnx)\.loads?\(|[uU]npickler\S*\.load\(")
_WEIGHTS = lazy_compile(r"model|checkpoint|ckpt|weight|state|resume|network|\.pth?\b", re.IGNORECASE)
_RESTORES = lazy_compile(r"(?:load|read|restore)\w*(?:checkpoint|ckpt|weights|state_dict|model|network)|resume", re.I)
_WRITES = lazy_compile(r"(?:^|[_.])(?:save|dump|write|export|mkdir|makedirs|to_csv|mk[sd]temp|_open_zipfile_writer)")
_READS_OR_WRITES = lazy_compile(rf"^_?(?:load|read|imread)|{_WRITES.pattern}")
_WRITE_CALL = lazy_compile(r"""open\(.*["'][wax][bt+]{0,2}["']|(?:\bsave|\.to_csv|mkdir|makedirs|write|\.dump)\w*\(""")
_READ_CALL = lazy_compile(r"(?:open|load|read|remove|unlink|rmtree|listdir|stat|getsize|rename)\w*\(")


def shows(frames: Sequence[Frame], fact: FrameFact) -> bool:
    """Test a fact that a cause has defined. Few are asked for in any log, so their patterns are compiled only then."""
    searched = frames[-_INNERMOST:] if fact.innermost else frames
    return bool(frames and re.search(fact.pattern, "\n".join(frame.location for frame in searched)))


def frame_facts(frames: Sequence[Frame]) -> Iterator[Fact]:
    """Yield what a traceback with at least one frame was doing."""
    inner = frames[-_INNERMOST:]
    everywhere, innermost = ("\n".join(frame.location for frame in part) for part in (frames, inner))
    if shows(frames, signs.SAMPLING):
        yield signs.SAMPLING
    if _UNPICKLER.search(inner[-1].location):
        yield signs.UNPICKLING
    if "__getitem__" in innermost and (user := user_frame(frames)) and user.function.endswith("__getitem__"):
        yield signs.SAMPLING
    if _TORCH_LOADS.search(everywhere) or _unpickles_weights(frames[-1]):
        yield signs.LOADING
        yield signs.RESTORING
    elif _writes(inner):
        yield signs.SAVING
    elif any(_RESTORES.search(frame.function) for frame in inner):
        yield signs.RESTORING


def _unpickles_weights(frame: Frame) -> bool:
    if _LOAD_CALL.search(frame.source):
        return True
    return bool(_UNPICKLE_CALL.search(frame.source) and _WEIGHTS.search(f"{frame.function} {frame.source}"))


def _writes(inner: Sequence[Frame]) -> bool:
    source = inner[-1].source
    if "multiprocessing/" in inner[-1].location:
        return False
    if _WRITE_CALL.search(source) or _WRITE_CALL.search((user_frame(inner) or inner[-1]).source):
        return True
    if _READ_CALL.search(source) and "mode" not in source:
        return False
    io_functions = (frame.function for frame in reversed(inner) if _READS_OR_WRITES.search(frame.function))
    return bool(_WRITES.search(next(io_functions, "")))
