"""Read what a name alone says: whether it is a checkpoint's, of which series, and of which step."""

import os
import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from torchward.storage.quarantine import is_set_aside

# Patterns stay strings until they are used, because compiling them all would slow down `check` on a single file.
_TORCH_SUFFIX = r"\.(?:pt|pth|ckpt|safetensors|pt2|ptl|jit|torchscript)(?:\.tar)?"
_COMPRESSED = r"(?:\.(?:gz|bz2|xz|lzma|z|lz4|zst))?"
_GENERAL_SUFFIX = rf"\.(?:pkl|pickle|pck|dill|joblib|npy|npz|zip){_COMPRESSED}"
_UNREAD_SUFFIX = r"\.(?:h5|hdf5|keras|msgpack|onnx|gguf|pdparams|nemo|eqx)"
_SUFFIX = rf"(?:{_TORCH_SUFFIX}{_COMPRESSED}|{_GENERAL_SUFFIX}|{_UNREAD_SUFFIX}|\.bin)$"
_TORCH_NAME = (
    rf".*{_TORCH_SUFFIX}|(.*(pytorch|adapter)_model|model|checkpoint|ckpt|optimizer|scheduler|training_args).*\.bin"
    r"|(random_states|custom_checkpoint)_\d+\.pkl|(sampler|dl_state_dict)(_\d+)?\.bin"
)
_NEVER_A_CHECKPOINT = (
    r"events\.out\.tfevents.*|.*\.(jsonl?|txt|log|out|err|md|ya?ml|toml|ini|cfg|conf|gin|xml|csv|tsv|py[ci]?|[ch]|[ch]pp"
    r"|ipynb|sh|html?|png|jpe?g|gif|webp|svg|pdf|wav|mp3|mp4|flac|parquet|arrow|so|lock|pid|wandb|distcp)(\.\d+|\.gz)?"
)
_SCRATCH = (
    r"te?mp([-_.].*|\w{8})|.*([-_.](te?mp\w*|part|partial|incomplete|unfinished|crdownload|bak|old|corrupt\w*)|~)"
)

_STEP_WORDS = r"(?:global_?)?steps?|iter(?:ation)?s?|it|updates?|batch|ba"
_EPOCH_WORDS = r"epochs?|ep|e"
_CHECKPOINT_WORDS = r"checkpoint|ckpt|chkpt|snapshot"
_MODEL_WORDS = rf".*(?:{_CHECKPOINT_WORDS}|model)s?|weights|params|state|policy|agent|net|last|latest|best"
_OPTIMIZER_WORDS = r"optim\w*|opt|sched\w*|scaler|rng"
_CONFIG_WORDS = r"config\w*|cfg|conf|args|opts|hparams|hyperparam\w*|settings"
_DATA_WORDS = (
    r"pred(?:iction)?s?|logits|probs|scores|outputs|samples?|results?|metrics|stats|history|losses|logs?|labels"
    r"|targets|features|feats|embeddings|activations|data|datasets?|cache|vocab|tokenizer|tokens|meta|buffer"
    r"|vecnormalize|evaluations|images|indices|splits?|code|src|source"
)
_METRIC_WORDS = r"loss|acc|accuracy|score|rewards?"
# These words tell when or why a checkpoint was saved, and not which model it is of.
_GENERIC_WORDS = (
    rf"{_CHECKPOINT_WORDS}|{_STEP_WORDS}|{_EPOCH_WORDS}|{_METRIC_WORDS}|model|weights|params|state|dict|pytorch|global"
    r"|last|latest|best|final|current|resume|interrupt\w*|emergency|preempt\w*|hpc|backup|auto\w*|saved?|train(?:ing)?"
    r"|val|valid|eval|test|lr|[kmtv]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
)
_NUMBERED_FOLDER = (
    rf"(?:(?:{_CHECKPOINT_WORDS}|global_?step|step|iter|iteration|epoch)[-_=.]?"
    rf"|.*[-_.](?:{_CHECKPOINT_WORDS}|step|iter|epoch)[-_=])\d+[km]?(?:[-_].*)?|\d+"
)
# A number and the word before it. A decimal, or a number with an exponent, is a metric or a learning rate.
_NUMBER = r"([a-z]*)([-_=. ]?)(\d+\.\d+(?:e-?\d+)?|\d+e-\d+|\d{1,30})([km](?![a-z]))?"
_METRIC_OR_HASH = r"(?<![a-z])[a-z]+\d?[-_=]?-?\d+\.\d+(?![\dkm])|(?<![a-z\d])(?=[a-f]*\d)[a-f\d]{6,}(?![a-z\d])"
_SCALES = {"": 1, "k": 1000, "m": 1_000_000}
_NOT_A_COUNTER = r".*(loss|acc|accuracy|score|lr|seed|rank|fold|shard|part|of|top|version|size)|v|bs|f|fp|bf"
# Lightning puts a metric such as `val/loss` in a checkpoint's name, which makes `epoch=3-val` a folder.
_CUT_AT_A_SLASH = r".*=.*[-_](val|valid|validation|train|test|eval|metrics?|loss)"
_TRAILING_UNIT = r"(?<![a-z\d.=])(\d{1,30}[km]?)[-_]?(steps|iters|epochs)(?![a-z]|[-_=]?\d)"
_SMALLEST_DATE = 19_700_101


class Position(NamedTuple):
    """How far training had come. `is_labelled` means that a word such as `step` or `ckpt` precedes the number."""

    unit: Literal["step", "epoch"]
    numbers: tuple[int, ...]
    is_labelled: bool


def may_be_checkpoint(path: str) -> bool:
    """Whether a file's name leaves it possible that it is a checkpoint, in any format. Nothing is read."""
    name = os.path.basename(path)
    if name.startswith(".torchward-") or is_never_a_checkpoint(name):
        return False
    return has_torch_name(name) or suggests_model(name) or _matches(f".*{_SUFFIX}", name.removesuffix(".bin"))


def has_torch_name(name: str) -> bool:
    """Whether this is a name that torch's files get: `model.pt`, `pytorch_model.bin`."""
    return _matches(_TORCH_NAME, name)


def has_general_suffix(name: str) -> bool:
    """Whether the suffix is that of a format used for checkpoints and other data alike: `.pkl`, `.npz`, `.zip`."""
    return _matches(f".*{_GENERAL_SUFFIX}", name)


def is_never_a_checkpoint(name: str) -> bool:
    """Whether this is the name of a log, a document, source code or pickled configuration."""
    return _matches(_NEVER_A_CHECKPOINT, name) or (has_general_suffix(name) and has_word(_CONFIG_WORDS, name))


def is_ignored(name: str) -> bool:
    """Whether a name is hidden (as all of torchward's own are), set aside, or another program's temporary file."""
    return name.startswith(".") or is_set_aside(name) or (not has_torch_name(name) and _matches(_SCRATCH, name))


def suggests_model(name: str) -> bool:
    return has_word(_MODEL_WORDS, name)


def holds_by_name(name: str) -> Literal["optimizer", "data"] | None:
    """Return what a name says that its file holds in place of a model: `val_preds_2.pt` holds data."""
    if has_word(f"{_DATA_WORDS}|{_CONFIG_WORDS}", name) or (has_word(_METRIC_WORDS, name) and not suggests_model(name)):
        return "data"
    return "optimizer" if has_word(_OPTIMIZER_WORDS, name) and not suggests_model(name) else None


def has_word(pattern: str, name: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in _words(name))


def subject_of(name: str) -> str:
    """Return the words that tell one model from another: `generator` for `generator_ep3.pt`, none for `last.pt`."""
    return " ".join(word for word in _words(name) if not re.fullmatch(_GENERIC_WORDS, word))


def is_own_name(name: str) -> bool:
    """Whether `Checkpoints` gives this name. A job that changes its number of ranks has both files and folders."""
    return _matches(r"step-\d{8,}(\.pt)?", name)


def series_of(name: str, placeholder: str = "#") -> str:
    """Return a name with a placeholder for each number, which is the same for all the checkpoints of a series."""
    return re.sub(r"\d+(\.\d+)?[kKmM](?![a-zA-Z])|\d+", placeholder, name)


def is_checkpoint_folder_name(name: str) -> bool:
    """Whether a name is like `checkpoint-30`, `step_000030`, `global_step100` or Lightning's folder `last.ckpt`."""
    return name.endswith(".ckpt") or (_matches(_NUMBERED_FOLDER, name) and not _matches(_CUT_AT_A_SLASH, name))


def leads_to_checkpoints(name: str) -> bool:
    """Whether Lightning or accelerate makes a folder of this name between a project's folder and its checkpoints."""
    return _matches(rf"lightning_logs|version_\d+|checkpoints|{_CUT_AT_A_SLASH}", name)


def holds_a_run(folder_name: str, names: Collection[str]) -> bool:
    """Whether a folder with a step's name holds many steps: `ckpt1/step_10.pt`, or a Slurm job's `4711/model_3.pt`."""
    own = position_of(folder_name)
    # In a folder with a plain name such as `step_100`, `model_0.pt` and `model_1.pt` are the files of two ranks.
    is_plain = _matches(r"(global_)?[a-z]+[-_=.]?\d+[km]?|.*\.ckpt", folder_name)
    for name in names:
        is_file = has_torch_name(name) or (has_general_suffix(name) and suggests_model(name))
        position = position_of(name) if is_file or is_checkpoint_folder_name(name) else None
        if position and (position.is_labelled or not is_plain) and not (own and position.numbers[-1] in own.numbers):
            return True
        if leads_to_checkpoints(name) or (is_file and has_word("last|latest|best", name)):
            return True
    return False


def position_of(name: str, *, in_series: bool = False) -> Position | None:
    """Return the step or epoch in a name. Digits joined to any word, as in `net50`, count only if `in_series`."""
    stem = re.sub(r"-\d+-of-\d+", "", _stem(name))
    steps, epochs, counted, free, joined = (list[int]() for _ in range(5))
    for word, separator, digits, scale in re.findall(_NUMBER, re.sub(_TRAILING_UNIT, r"\2=\1", stem)):
        if not (digits.isdigit() or (scale and len(digits) < 30)) or re.fullmatch(_NOT_A_COUNTER, word):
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
            joined.append(number)
    if steps:
        # Lightning's `step=` counts from the start of training. Other steps may count from the start of the epoch.
        return Position("step", (steps[0],) if "step=" in stem else (*epochs[:1], steps[0]), True)
    if epochs:
        return Position("epoch", (epochs[0],), True)
    if numbers := counted or free or (joined if in_series and not has_word("last|latest", name) else []):
        return Position("step", tuple(numbers), bool(counted))
    return None


def stated_progress(
    name: str, step: int | None, epoch: int | None, *, in_series: bool
) -> tuple[int | None, int | None]:
    """Return a checkpoint's step and epoch: those in its name, or else `step` and `epoch` from its contents."""
    position = position_of(name, in_series=in_series) if re.search(r"\d", name) else None
    if position is None or (position.numbers[0] >= _SMALLEST_DATE and not has_word(_STEP_WORDS, name)):
        return step, epoch
    number = position.numbers[-1]
    if position.unit == "epoch" or (number == epoch and not has_word(_STEP_WORDS, name)):
        return step, number
    # The 224 in a lone `vit_base_224.pt` may not be a step.
    is_step = in_series or position.is_labelled or not subject_of(name)
    return number if is_step else step, epoch


def _matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name.lower(), re.DOTALL) is not None


def _stem(name: str) -> str:
    return re.sub(_SUFFIX, "", name.lower())


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(_METRIC_OR_HASH, " ", _stem(name)))
