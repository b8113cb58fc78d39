"""A traceback's frames, in each style that prints them, and what they say the program was doing."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchward.causes import signs
from torchward.causes.signs import Fact

_INNERMOST = 4

_FILE = r"(?P<path>(?:[A-Za-z]:)?[^\s:\"']{0,400}\.pyx?|<ipython-input-[\w-]+>)"
_NAME = r"(?P<function>[\w.<>]+)"
_STYLES = (
    re.compile(rf" *File +\"?(?P<path>[^\"]{{1,400}}?)\"?, +line +(?P<line>\d{{1,9}})(?:,? +in +{_NAME})?"),
    re.compile(rf" *(?:Cell|Input) (?P<path>In ?\[\d*\]),(?: line (?P<line>\d{{1,9}})| in {_NAME})"),
    re.compile(rf" *(?:File )?{_FILE}(?::(?P<line>\d{{1,9}}))?[,:]? in {_NAME}"),
    re.compile(rf" *(?:File )?{_FILE}:(?P<line>\d{{1,9}})(?P<function>):?$"),
)
_SIGNATURE = re.compile(r"^\((?:[^()]|\([^()]*\))*\)?")
_LIBRARY = re.compile(
    r"-packages/|/lib/python|/Lib/|^<(?!ipython|stdin)|/bin/|\.pyx$|/torch/|/torchward/"
    r"|(?:conda\d?|[Pp]ython\d*|/envs/[^/]+)/lib/"
)
_ENTRY_POINT = re.compile(
    r"<module>|<cell|_run_module_as_main|_run_code|_bootstrap$|_wrap$|spawn_main|decorated_main|^test_|^$"
)
_SCRIPT = re.compile(r"\w*(?:main|launch|train|run|cli|Fire)\(.*")
"""The call with which an installed script, such as a launcher's, starts its work."""
_TIDYING_UP = frozenset({"__del__", "_run_finalizers", "_remove_temp_dir", "_exitfunc", "_exit_function"})

_TORCH_LOADS = re.compile(
    r"torch/(jit/_)?serialization\.py:\S*(load|_reader|_is_zipfile|find_class|restore_location|_deserialize)"
    r"|_weights_only_unpickler|safetensors/\w+\.py:load|state_dict_loader\.py|:read_metadata|:load_from_json"
    r"|:load_torch_file|torch/export/\S*:load|torchward/checkpoint/loading"
)
_UNPICKLER = re.compile(r"_weights_only_unpickler\.py|torch/serialization\.py:(_legacy_load|_load)$")
_PIPES = re.compile(r"multiprocessing/(connection|resource_sharer|spawn)\.py")
_LOAD_CALL = re.compile(r"\b(?:torch|jit|th|T|dcp)\.load\(|\bload_file\(|\bsafe_open\(|\bf\.get_tensor\(")
_UNPICKLE_CALL = re.compile(r"(?:pickle|pkl|joblib|dill|np|numpy|onnx)\.loads?\(|[uU]npickler\S*\.load\(")
_WEIGHTS = re.compile(r"model|checkpoint|ckpt|weight|state|resume|network|\.pth?\b", re.IGNORECASE)
_RESTORES = re.compile(r"(?:load|read|restore)\w*(?:checkpoint|ckpt|weights|state_dict|model|network)|resume", re.I)
_WRITES = re.compile(r"(?:^|[_.])(?:save|dump|write|export|mkdir|makedirs|to_csv|mk[sd]temp|_open_zipfile_writer)")
_READS_OR_WRITES = re.compile(rf"^_?(?:load|read|imread)|{_WRITES.pattern}")
_WRITE_CALL = re.compile(r"""open\(.*["'][wax][bt+]{0,2}["']|(?:\bsave|\.to_csv|mkdir|makedirs|write|\.dump)\w*\(""")
_READ_CALL = re.compile(r"(?:open|load|read|remove|unlink|rmtree|listdir|stat|getsize|rename)\w*\(")
_ANYWHERE = {
    signs.SAMPLING: re.compile(
        r"_utils/fetch\.py|:_worker_loop|:(pil|default)_loader|data\w*(/\w+)?\.py:\S*__getitem__"
    ),
    signs.FORKED: re.compile(r"process\.py:_bootstrap|popen_fork\.py|:_worker_loop|pool\.py:worker|spawn\.py:_wrap"),
    signs.RECEIVING: re.compile(r"reductions\.py:rebuild_storage"),
    signs.REIMPORTING: re.compile(r":_check_not_importing_main|:_fixup_main_from_\w+\n[\s\S]*:get_preparation_data"),
    signs.STOPPING_WORKERS: re.compile(r"_shutdown_workers|:_exit_function"),
    signs.CONNECTING: re.compile(r"rendezvous|:init_process_group"),
}
_INNER = {
    signs.SHARING: re.compile(
        r"multiprocessing/(reductions|synchronize|shared_memory|heap)\.py|:\S*(_new_shared|_share_f|share_memory_)"
    ),
    signs.SPAWNING: re.compile(
        r"multiprocessing/(popen_\w+|forking)\.py:(?!poll|wait)|(?<!torch)/multiprocessing/spawn\.py:_main"
        r"|reduction\.py:dump\b|:_execute_child|threading\.py:start"
    ),
    signs.READING_ARRAY: re.compile(r"numpy/\S*:read_array|numpy/\S*memmap\.py"),
    signs.EXECUTING: re.compile(r":_execute_child"),
    signs.ASSIGNING: re.compile(r"torch/(nn/modules/module|optim/optimizer)\.py:(_load_from|load)_state_dict$"),
    signs.READING_INDEX: re.compile(r"checkpoint/state_dict_loader\.py:local_step$"),
    signs.COPYING: re.compile(r"/copy\.py:"),
    signs.COMMUNICATING: re.compile(r"torch/distributed/(?!checkpoint|elastic/multiprocessing)|parallel/distributed"),
}


class Frame(NamedTuple):
    """`source` is the line of code that the traceback shows for it, if any."""

    path: str
    line: int | None
    function: str
    source: str = ""

    def __str__(self) -> str:
        return self.path + f":{self.line}" * bool(self.line) + f", in {self.function}" * bool(self.function)

    @property
    def place(self) -> str:
        return f"{self.path}:{self.function}".replace("\\", "/")


def parse_frame(text: str) -> tuple[Frame, str] | None:
    """The frame that `text` starts with, and the rest of the line."""
    if ".py" in text or "File" in text or "In" in text or "<ipython" in text:
        for style in _STYLES:
            if found := style.match(text):
                line = int(found["line"]) if found["line"] else None
                rest = _SIGNATURE.sub("", text[found.end() :])
                return Frame(found["path"], line, found["function"] or ""), rest
    return None


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame that is not in a library."""
    return next((frame for frame in reversed(frames) if not _LIBRARY.search(frame.path.replace("\\", "/"))), None)


def reached_the_top(frames: Sequence[Frame]) -> bool:
    """A handler's traceback starts at the handler; one that ended a process starts where the process did."""
    return bool(frames and _ENTRY_POINT.search(frames[0].function))


def starts_in_an_import(frames: Sequence[Frame]) -> bool:
    """A library that fails to load an optional part prints a traceback from its own top level, and goes on."""
    first = frames[0]
    is_script = _SCRIPT.search(first.source) or any(_SCRIPT.fullmatch(f"{frame.function}()") for frame in frames[1:2])
    return first.function == "<module>" and "-packages/" in first.place and not is_script


def tidying_up(frames: Sequence[Frame]) -> bool:
    return any(frame.function in _TIDYING_UP for frame in frames)


def awaits_another_process(frames: Sequence[Frame]) -> bool:
    """Whether this was raised on a pipe between processes, as it is when the one at the other end has failed."""
    return bool(frames and _PIPES.search(frames[-1].place))


def activities(frames: Sequence[Frame]) -> Iterator[Fact]:
    everywhere = "\n".join(frame.place for frame in frames)
    inner = frames[-_INNERMOST:]
    innermost = "\n".join(frame.place for frame in inner)
    yield from (fact for fact, pattern in _ANYWHERE.items() if pattern.search(everywhere))
    yield from (fact for fact, pattern in _INNER.items() if pattern.search(innermost))
    if _UNPICKLER.search(inner[-1].place):
        yield signs.UNPICKLING
    if "__getitem__" in innermost and (users := users_frame(frames)) and users.function.endswith("__getitem__"):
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
    if "multiprocessing/" in inner[-1].place:
        return False
    if _WRITE_CALL.search(source) or _WRITE_CALL.search((users_frame(inner) or inner[-1]).source):
        return True
    if _READ_CALL.search(source) and "mode" not in source:
        return False
    telling = (frame.function for frame in reversed(inner) if _READS_OR_WRITES.search(frame.function))
    return bool(_WRITES.search(next(telling, "")))
