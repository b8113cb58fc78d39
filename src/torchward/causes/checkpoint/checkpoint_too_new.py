from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import HALF_BUILT_OBJECT, LOADING, NO_FRAMES, certain, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    package = "numpy" if "numpy" in situation.message else "safetensors" if "variant" in situation.message else "torch"
    if "pickle protocol" in situation.message:
        yield Fix("Load it with a Python version at least as new as the one that saved it.")
    else:
        yield Fix(
            f"Upgrade {package} to at least the version that saved it.",
            situation.shell("pip install --upgrade {package}", package=package),
        )
    if package == "numpy" or "pickle protocol" in situation.message:
        yield Fix("Or load it in the newer environment and save only its tensors.", "torch.save(state_dict, path)")
    elif package == "torch" and "float8" not in situation.message:
        yield Fix(
            "Or load it in the newer environment and save the weights in the old format.",
            "torch.save(state_dict, path, _use_new_zipfile_serialization=False)",
        )


CAUSE = Cause(
    id="checkpoint-too-new",
    summary="The checkpoint was saved by newer software than is loading it.",
    explanation="""The file is intact, but it uses a format version, data type or pickle protocol that this version of
    torch, numpy or Python does not know. The best-known case is the zip format that became the default in torch
    1.6.""",
    signs=(
        certain(
            "kMaxSupportedFileFormatVersion",
            "maximum supported version for reading is",
            "Your PyTorch installation may be too old",
            "Can't get attribute '_rebuild_* module 'torch",
            "has no attribute '_rebuild_",
            "The model version must be between",
        ),
        certain(
            "unsupported pickle protocol",
            "No module named 'numpy._core",
            "module 'torch' has no attribute 'float8",
            "module 'torch' has no attribute *Storage",
            "Can't get attribute * on <module 'torch'",
            "Can't get attribute * on <module 'torch.storage'",
            during=(LOADING, NO_FRAMES),
        ),
        certain("Error while deserializing header * unknown variant"),
        likely("is a zip archive (did you mean to use torch.jit.load", or_else=("wrong-loader",)),
        likely(
            "Unknown builtin op: aten::",
            "Unknown type name 'NoneType'",
            "invalid literal for int() with base 8",
            during=(LOADING,),
        ),
    ),
    fixes=_fixes,
    later_errors=HALF_BUILT_OBJECT,
)
