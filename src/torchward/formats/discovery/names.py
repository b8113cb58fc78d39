"""What a name alone says: whether it is a checkpoint's, and of which step."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from torchward.storage.quarantine import is_set_aside

_CHECKPOINT_SUFFIX = r"\.(pt|pth|ckpt|safetensors|pt2|ptl|jit|torchscript)(\.tar)?"
_CHECKPOINT = re.compile(
    rf".*{_CHECKPOINT_SUFFIX}|(.*(pytorch|adapter)_model|model|checkpoint|ckpt|optimizer|scheduler|training_args).*\.bin"
    r"|(random_states|custom_checkpoint)_\d+\.pkl|(sampler|dl_state_dict)(_\d+)?\.bin",
    re.IGNORECASE,
)
_NEVER_A_CHECKPOINT = re.compile(
    r"events\.out\.tfevents.*|.*\.(jsonl?|txt|log|out|err|md|ya?ml|toml|csv|tsv|py[ci]?|[ch]|[ch]pp|ipynb|sh|html?|png|jpe?g|gif|webp"
    r"|svg|pdf|wav|mp3|mp4|flac|npy|npz|parquet|arrow|onnx|h5|gguf|so|lock|wandb|distcp)",
    re.IGNORECASE,
)
_SCRATCH = re.compile(
    r"te?mp([-_.].*|\w{8})|.*([-_.](te?mp\w*|part|partial|incomplete|unfinished|crdownload|bak|old|corrupt\w*)|~)",
    re.IGNORECASE,
)

_STEP_WORDS = r"(?:global_?)?steps?|iter(?:ation)?s?|it|updates?|batch|ba"
_EPOCH_WORDS = r"epochs?|ep|e"
_CHECKPOINT_WORDS = r"checkpoint|ckpt|chkpt|snapshot"
_NUMBERED_FOLDER = re.compile(
    rf"(?:(?:{_CHECKPOINT_WORDS}|global_?step|step|iter|iteration|epoch)[-_=.]?"
    rf"|.*[-_.](?:{_CHECKPOINT_WORDS}|step|iter|epoch)[-_=])\d+[km]?(?:[-_].*)?|\d+",
    re.IGNORECASE,
)
# A number and the word before it. A decimal, or one with an exponent, is a metric or a rate.
_NUMBER = re.compile(r"([a-z]*)([-_=. ]?)(\d+\.\d+(?:e-?\d+)?|\d+e-\d+|\d{1,30})([km](?![a-z]))?")
_SCALES = {"": 1, "k": 1000, "m": 1_000_000}
_NOT_A_COUNTER = re.compile(
    r".*(loss|acc|accuracy|score|lr|seed|rank|fold|shard|part|of|top|version|size)|v|bs|f|fp|bf"
)
# Lightning names a checkpoint after a metric such as `val/loss`, and so makes a folder of `epoch=3-val`.
_CUT_AT_A_SLASH = re.compile(r".*=.*[-_](val|valid|validation|train|test|eval|metrics?|loss)", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+")
_LAST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])")
_TRAILING_UNIT = re.compile(r"(?<![a-z\d.=])(\d{1,30}[km]?)[-_]?(steps|iters|epochs)(?![a-z]|[-_=]?\d)")

Unit = Literal["step", "epoch"]


class Position(NamedTuple):
    """How far training had come. `is_labelled` says that the name calls it a step or an epoch, in so many words."""

    unit: Unit
    numbers: tuple[int, ...]
    is_labelled: bool


def is_checkpoint_name(name: str) -> bool:
    return _CHECKPOINT.fullmatch(name) is not None


def is_passed_over(name: str) -> bool:
    """Hidden names (torchward's own temporary ones too), what was set aside, and other programs' scratch."""
    if name.startswith(".") or is_set_aside(name):
        return True
    return not is_checkpoint_name(name) and _SCRATCH.fullmatch(name) is not None


def is_never_a_checkpoint(name: str) -> bool:
    return _NEVER_A_CHECKPOINT.fullmatch(name) is not None


def is_checkpoint_folder_name(name: str) -> bool:
    """`checkpoint-30`, `step_000030`, `global_step100`, or Lightning's `last.ckpt` when it is a folder."""
    return name.endswith(".ckpt") or bool(_NUMBERED_FOLDER.fullmatch(name) and not _CUT_AT_A_SLASH.fullmatch(name))


def holds_a_run(folder_name: str, names: Collection[str]) -> bool:
    """Whether a folder with a step's name holds many steps: `ckpt1/step_10.pt`, or a Slurm job's `4711/model_3.pt`."""
    own = position_of(folder_name)
    # Only under a plain `step_100` are `model_0.pt` and `model_1.pt` taken for the parts of two ranks.
    is_plain = re.fullmatch(r"(global_)?[a-z]+[-_=.]?\d+[km]?|.*\.ckpt", folder_name, re.IGNORECASE) is not None
    for name in names:
        position = position_of(name) if is_checkpoint_name(name) or is_checkpoint_folder_name(name) else None
        if position and (position.is_labelled or not is_plain) and not (own and position.numbers[-1] in own.numbers):
            return True
        if leads_to_checkpoints(name) or (is_checkpoint_name(name) and (means_last(name) or "best" in name)):
            return True
    return False


def leads_to_checkpoints(name: str) -> bool:
    """The way from a project's folder to its checkpoints, for Lightning and accelerate."""
    return bool(re.fullmatch(r"lightning_logs|version_\d+|checkpoints", name) or _CUT_AT_A_SLASH.fullmatch(name))


def means_last(name: str) -> bool:
    return _LAST.search(name.lower()) is not None


def series_of(name: str) -> str:
    """What the names of one job's checkpoints have in common."""
    return re.sub(r"\d+(\.\d+)?[kKmM](?![a-zA-Z])|\d+", "#", name)


def natural_key(name: str) -> list[str]:
    """Sorts `model_9` before `model_10`."""
    return [part.zfill(32) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def position_of(name: str, *, in_series: bool = False) -> Position | None:
    """Digits that are glued to just any word, as in `resnet50`, count only `in_series` with other such names."""
    stem = _SHARD.sub("", re.sub(rf"{_CHECKPOINT_SUFFIX}$", "", name.lower()))
    steps, epochs, counted, free, glued = (list[int]() for _ in range(5))
    for word, separator, digits, scale in _NUMBER.findall(_TRAILING_UNIT.sub(r"\2=\1", stem)):
        if not (digits.isdigit() or (scale and len(digits) < 30)) or _NOT_A_COUNTER.fullmatch(word):
            continue
        number = int(digits) * _SCALES[scale] if digits.isdigit() else round(float(digits) * _SCALES[scale])
        if re.fullmatch(_STEP_WORDS, word) or word.endswith("step"):
            steps.append(number)
        elif re.fullmatch(_EPOCH_WORDS, word) or word.endswith("epoch"):
            epochs.append(number)
        elif counted or re.fullmatch(_CHECKPOINT_WORDS, word):
            counted.append(number)
        elif separator or word in ("", "model"):
            free.append(number)
        else:
            glued.append(number)
    if steps:
        # Lightning's `step=` counts from the start of training. Others may count from the start of the epoch.
        return Position("step", (steps[0],) if "step=" in stem else (*epochs[:1], steps[0]), True)
    if epochs:
        return Position("epoch", (epochs[0],), True)
    if numbers := counted or free or (glued if in_series and not means_last(name) else []):
        return Position("step", tuple(numbers), bool(counted))
    return None
