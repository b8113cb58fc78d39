import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.checkpoint import check_file
from torchward.causes.signs import HALF_BUILT_OBJECT, Priority, certain, likely

# Valid pickle opcodes that some versions of the weights-only unpickler reject: bytes, a float, a protocol 4 frame.
_VALID_OPCODES = (66, 67, 71, 149)
_LEGACY_TAR = "legacy .tar"
# torch names one refusal at a time, and an array needs four names. numpy 2 moved two of them, so both places are given.
_ALLOW_NUMPY = """import numpy as np
allowed = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD")]
for make in (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]):
    allowed += [(make, f"numpy.{core}.multiarray.{make.__name__}") for core in ("core", "_core")]
torch.serialization.add_safe_globals(allowed)"""


def _refused(situation: Situation) -> str | None:
    found = re.search(r"(?:GLOBAL|Unsupported class) ([A-Za-z_][\w.]{0,200}\w)", situation.message, re.ASCII)
    return found[1] if found else None


def _details(situation: Situation) -> Iterator[str]:
    if name := _refused(situation):
        yield f"The file needs {name}."
    elif _LEGACY_TAR in situation.message:
        yield "torch gives this error for its oldest format, and also for a damaged file that starts with zeros."


def _fixes(situation: Situation) -> Iterator[Fix]:
    if _LEGACY_TAR in situation.message:
        yield Fix("If the file is intact, ask its authors for a newer format. An allowlist cannot open this one.")
        return
    name = _refused(situation) or ""
    if name.split(".")[0] in ("os", "posix", "nt", "sys", "subprocess", "socket") or name.endswith(("eval", "exec")):
        yield Fix(f"Do not load this file: {name} can run commands, and no checkpoint needs it.")
        return
    if re.fullmatch(r"numpy\.(?:_?core\.multiarray\.(?:_reconstruct|scalar)|ndarray|dtype)", name):
        yield Fix("Allow numpy's arrays and numbers, which run no code.", _ALLOW_NUMPY)
    elif name:
        allow = f"torch.serialization.add_safe_globals([{name.removeprefix('__main__.')}])"
        yield Fix(f"If you know and trust {name}, import it and allow it.", allow)
    yield Fix(
        "List all that the file needs, without running it, and pass what you trust to `add_safe_globals`.",
        f"print(torch.serialization.get_unsafe_globals_in_checkpoint({situation.path_in_python}))",
    )
    yield Fix("In files of your own, save only tensors and plain values: a state_dict, not the model or its config.")


CAUSE = Cause(
    id="weights-only-blocked",
    summary="`torch.load` refused an object in the checkpoint that is not a tensor or a plain value.",
    explanation="""Since torch 2.6, `torch.load` builds only tensors and plain containers by default, because any other
    pickled object can run code. The file is probably intact. Turning the check off runs whatever code the file
    contains, so never do that for a file from an unknown source.""",
    signs=(
        certain(
            "Unsupported global: GLOBAL",
            "was not an allowed global by default",
            "WeightsUnpickler error: Unsupported class",
            "Trying to load unsupported GLOBAL",
            "Can only build Tensor, * but got",
            "Trying to call reduce for unrecognized function",
            "Can only SETITEM",
            "Can only create new object for nn.Parameter",
            "Can only append to lists, but got",
            "must be imported to load DTensors",
            "must be imported to load nested jagged tensors",
            *(f"Unsupported operand {opcode}" for opcode in _VALID_OPCODES),
        ),
        likely("with files saved in * legacy .tar format", or_else=("checkpoint-corrupt",)),
        likely(
            "Weights only load failed",
            "we changed the default value of the weights_only argument",
            "we now require users to upgrade torch to at least v2.6",
            or_else=("checkpoint-corrupt", "not-a-checkpoint"),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    details=_details,
    confirm=check_file,
    later_errors=HALF_BUILT_OBJECT,
    inspect="file",
    load_caveat="weights_only refuses it",
)
