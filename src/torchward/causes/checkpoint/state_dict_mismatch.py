import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import NO_FRAMES, RAISED, RESTORING, Priority, certain, in_frames, likely

_ASSIGNING = in_frames(
    "inside torch's `load_state_dict`",
    r"torch/(nn/modules/module|optim/optimizer)\.py:(_load_from|load)_state_dict$",
    innermost=True,
)
_WRAPPERS = {"module.": "DataParallel or DDP", "_orig_mod.": "torch.compile"}
# Loaders that skip the mismatched weights and continue print the same lists.
_LISTS = (
    "Missing key(s) in state_dict",
    "Unexpected key(s) in state_dict",
    "size mismatch for * copying a param",
    "While copying the parameter named",
    "unexpected key * in state_dict",
    "missing keys in state_dict",
)


def _keys(kind: str, message: str) -> list[str]:
    listed = re.search(rf'{kind} key\(s\) in state_dict:((?: ?"[\w.]+",?)+)', message)
    return re.findall(r'"([\w.]+)"', listed[1]) if listed else []


def _prefix(longer: list[str], shorter: list[str]) -> str | None:
    """Return the prefix that all keys in `longer` have and those in `shorter` lack."""
    if not longer:
        return None
    known = [prefix for prefix in _WRAPPERS if not any(key.startswith(prefix) for key in shorter)]
    found = [longer[0].removesuffix(key) for key in shorter[:1] if longer[0].endswith(f".{key}")]
    return next((prefix for prefix in found + known if all(key.startswith(prefix) for key in longer)), None)


def _prefixes(situation: Situation) -> tuple[str | None, str | None]:
    """Return the prefix that only the file's keys have, and the one that only the model's keys have."""
    missing, unexpected = _keys("Missing", situation.message), _keys("Unexpected", situation.message)
    return _prefix(unexpected, missing), _prefix(missing, unexpected)


def _details(situation: Situation) -> Iterator[str]:
    for prefix, keys in zip(_prefixes(situation), ("unexpected", "missing"), strict=True):
        if prefix:
            origin = f", which {_WRAPPERS[prefix]} adds" if prefix in _WRAPPERS else ""
            yield f"Every {keys} key starts with `{prefix}`{origin}."


def _fixes(situation: Situation) -> Iterator[Fix]:
    in_file, in_model = _prefixes(situation)
    if in_file:
        yield Fix(
            "Remove the prefix from the keys.", f'state = {{k.removeprefix("{in_file}"): v for k, v in state.items()}}'
        )
    elif in_model:
        yield Fix(
            "Load before you wrap the model, or add the prefix.",
            f'state = {{"{in_model}" + k: v for k, v in state.items()}}',
        )
    elif inner := {"state_dict", "model", "model_state_dict"}.intersection(_keys("Unexpected", situation.message)):
        yield Fix("The weights are nested inside the checkpoint.", f'model.load_state_dict(state["{min(inner)}"])')
    elif "DP world size" in situation.message:
        yield Fix("Resume on as many GPUs as saved it, or convert it with DeepSpeed's ds_to_universal.py.")
    elif "parameter group" in situation.message:
        yield Fix(
            "Give the optimizer the same parameters, with the same groups and frozen layers, as the run that saved it."
        )
        yield Fix("If you changed them on purpose, load only the model's weights, and start a new optimizer.")
    else:
        yield Fix("Build the model and optimizer with the same code and settings as the run that saved them.")
        yield Fix("See which keys differ.", "print(sorted(set(state) ^ set(model.state_dict())))")


CAUSE = Cause(
    id="state-dict-mismatch",
    summary="The checkpoint's keys or shapes do not fit this model or optimizer.",
    explanation="""The file loaded, but it is for another architecture or model size, or its keys have a prefix from a
    wrapper such as DDP. `strict=False` only hides the problem, because the weights that do not match keep their random
    initial values.""",
    signs=(
        certain(
            "Error(s) in loading state_dict",
            "loaded state dict contains a parameter group that doesn't match",
            "loaded state dict has a different number of parameter groups",
            "Missing key in checkpoint state_dict",
            "Size mismatch between saved * and current",
            "Trying to set a tensor of shape * this look",
            "The state dictionary of the model you are trying to load is corrupted",
            "You set ignore_mismatched_sizes to False",
            "The checkpoint being loaded used a DP world size of",
            "Cannot load model parameters from checkpoint * architectures match",
            "Missing optimizer state for parameter * in checkpoint",
        ),
        likely("Cannot load * because * expected shape", during=(RESTORING, NO_FRAMES), priority=Priority.SIDE_EFFECT),
        certain(*_LISTS, "weights were not initialized from checkpoint", given=(RAISED,)),
        likely(*_LISTS, priority=Priority.LAST_RESORT),
        likely(_ASSIGNING, given=("size", "shape", "KeyError"), priority=Priority.LAST_RESORT),
    ),
    fixes=_fixes,
    details=_details,
)
