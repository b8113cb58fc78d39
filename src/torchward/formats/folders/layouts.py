"""Recognize each framework's checkpoint folder from the names in it, and find the files that it lacks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from torchward.formats.discovery.names import has_general_suffix, has_torch_name, holds_by_name, series_of
from torchward.formats.errors import CannotJudge, Incomplete
from torchward.formats.folders import dcp
from torchward.formats.result import listing

MAX_SHARDS = 100_000

FolderLayout = Literal["dcp", "trainer", "accelerate", "deepspeed", "model", "numbered", "unstarted"]
"""`model` is from `save_pretrained`. `numbered` is any other `step_100/`. `unstarted` was made and never filled."""

TRAINER_STATE = "trainer_state.json"
TRAINING_ARGS = "training_args.bin"
CONFIGS = frozenset({"config.json", "adapter_config.json", "generation_config.json"})
WRITTEN_FIRST = CONFIGS | {"README.md"}
"""What `save_pretrained` writes before the weights."""
INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")

_WEIGHTS = re.compile(r"(model|(diffusion_)?pytorch_model|adapter_model)(_\d+)?(\.\w+)?\.(safetensors|bin)")
_SHARD = re.compile(r"(.*model.*-)(\d{1,9})(-of-(\d{1,9})(\.\w+)?\.(?:safetensors|bin))")
_MODEL_STATES = re.compile(r"(?:zero_pp_rank_(\d{1,9})_)?mp_rank_(\d{1,9})_model_states\.pt")
_OPTIM_STATES = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,9})_?mp_rank_(\d{1,9})_optim_states\.pt")
_RANDOM_STATES = re.compile(r"random_states_(\d{1,9})\.pkl")
_RNG_STATE = re.compile(r"rng_state(?:_(\d{1,9}))?\.pth")
_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
_OPTIMIZER = re.compile(r".*optimizer.*|global_step\d+")  # Also of FSDP, DeepSpeed, XLA and SageMaker.
_WEIGHTS_FOLDER = re.compile(r"pytorch_model_fsdp.*|global_step\d+")


def framework_layout(folder_name: str, names: Collection[str]) -> FolderLayout | None:
    """Return which framework wrote a folder that holds `names`, or None if none did."""
    has_trainer_files = TRAINER_STATE in names or TRAINING_ARGS in names
    resumes = "optimizer.pt" in names or "scheduler.pt" in names or _any(_RNG_STATE, names)
    if has_trainer_files and (resumes or _TRAINER_FOLDER.fullmatch(folder_name)):
        return "trainer"
    if _TRAINER_FOLDER.fullmatch(folder_name):
        # Other ranks save their RNG state without waiting for rank 0, which starts with the model.
        saved = [name for name in names if _is_saved_state(name)]
        others = [name for name in saved if not _RNG_STATE.fullmatch(name)]
        if (saved and not others) or (min(rng_ranks(names), default=0) > 0 and all(map(is_part_of_model, others))):
            return "trainer"
    if _any(dcp.SHARD, names) or _any(dcp.METADATA, names):
        return "dcp"
    if _any(_RANDOM_STATES, names) or (
        "optimizer.bin" in names and _any(_WEIGHTS, names) and "config.json" not in names
    ):
        return "accelerate"
    if _any(_MODEL_STATES, names) or _any(_OPTIM_STATES, names):
        return "deepspeed"
    is_described = TRAINING_ARGS in names or not CONFIGS.isdisjoint(names)
    if _any(INDEX, names) or _any(_SHARD, names) or (_any(_WEIGHTS, names) and is_described):
        return "model"
    return None


def is_part_of_model(name: str) -> bool:
    return name == TRAINING_ARGS or any(pattern.fullmatch(name) for pattern in (_WEIGHTS, _SHARD))


def is_read_on_resume(name: str) -> bool:
    patterns = (_WEIGHTS, _SHARD, _RNG_STATE, _RANDOM_STATES, _MODEL_STATES, _OPTIM_STATES)
    return name.startswith(("optimizer.", "scheduler.")) or any(pattern.fullmatch(name) for pattern in patterns)


def is_trainer_name_with_only_weights(folder_name: str, names: Collection[str]) -> bool:
    """Whether a `checkpoint-N` holds only a model, as it does if Trainer is killed just after saving the weights."""
    saved = [name for name in names if _is_saved_state(name)]
    return bool(saved and _TRAINER_FOLDER.fullmatch(folder_name)) and all(map(is_part_of_model, saved))


def require_files(layout: FolderLayout, names: Collection[str]) -> None:
    """Raise `Incomplete` if the names alone show that a file is missing."""
    if layout == "unstarted":
        raise Incomplete("holds no weights: its save did not finish" if names else "is empty: its save did not finish")
    _require_shards(names)
    if layout == "trainer":
        _require_of_trainer(names)
    elif layout == "accelerate":
        ranks = _numbers(_RANDOM_STATES, names)
        if not ranks:
            raise Incomplete("lacks random_states_0.pkl, which accelerate writes last: the save did not finish")
        _require("random_states_{}.pkl", range(min(ranks), max(ranks)), ranks)


def first_deepspeed_states(names: Collection[str]) -> list[str | None]:
    """Return the name of one file of model states, and of one file of optimizer states."""
    return [min(filter(pattern.fullmatch, names), default=None) for pattern in (_MODEL_STATES, _OPTIM_STATES)]


def require_deepspeed_ranks(names: Collection[str], data_ranks: int, model_ranks: int, *, has_zero: bool) -> None:
    """Raise `Incomplete` if the files of a data-parallel or model-parallel rank are missing."""
    states = [match for name in names if (match := _MODEL_STATES.fullmatch(name))]
    if not states:
        raise Incomplete("lacks its model states, mp_rank_00_model_states.pt")
    data_ranks = max(data_ranks, max(_numbers(_MODEL_STATES, names) | _numbers(_OPTIM_STATES, names), default=0) + 1)
    _require("mp_rank_{:02}_model_states.pt", range(model_ranks), {int(match[2]) for match in states})
    for model_rank in sorted({match[2] for match in states}):
        own = [name for name in names if f"mp_rank_{model_rank}_" in name]
        name = f"zero_pp_rank_{{}}_mp_rank_{model_rank}"
        if states[0][1] is not None:
            _require(f"{name}_model_states.pt", range(data_ranks), _numbers(_MODEL_STATES, own))
        if has_zero or _any(_OPTIM_STATES, own):
            _require(f"{name}_optim_states.pt", range(data_ranks), _numbers(_OPTIM_STATES, own))


def compare_with_earlier(
    layout: FolderLayout, names: Collection[str], earlier: Sequence[tuple[FolderLayout | None, Collection[str]]]
) -> None:
    """Compare a folder with the ones before it, for layouts in which no file marks the end of a save.

    Raises `Incomplete` if it lacks a framework's last file, and `CannotJudge` if it only has fewer files.
    """
    own = _kinds_of_files(names)
    if not earlier or not all(own < _kinds_of_files(theirs) for _, theirs in earlier):
        return
    last_files = {"trainer": TRAINER_STATE, "accelerate": "random_states_0.pkl", "dcp": dcp.METADATA_NAME}
    for kind, last_file in last_files.items():
        if layout != kind and all(theirs == kind for theirs, _ in earlier):
            raise Incomplete(f"lacks {last_file}, which the checkpoints before it have: the save did not finish")
    if fewer := [name for name in earlier[0][1] if _is_saved_state(name) and series_of(name) not in own]:
        raise CannotJudge(f"may be unfinished: it lacks {listing(sorted(fewer))}, unlike the checkpoints before it")


def _kinds_of_files(names: Iterable[str]) -> set[str]:
    return {series_of(name) for name in names if _is_saved_state(name) or name in (TRAINER_STATE, ".metadata")}


def _is_saved_state(name: str) -> bool:
    is_general = has_general_suffix(name) and holds_by_name(name) != "data"
    return has_torch_name(name) or is_general or name.endswith("/")


def _require_of_trainer(names: Collection[str]) -> None:
    if TRAINER_STATE not in names:
        raise Incomplete(f"lacks {TRAINER_STATE}, which Trainer writes last: the save did not finish")
    bare = [name.removesuffix("/") for name in names]
    others = [name for name in bare if not (_OPTIMIZER.fullmatch(name) or _RNG_STATE.fullmatch(name))]
    has_weights = any(has_torch_name(name) for name in set(others) - {"scheduler.pt", "scaler.pt", TRAINING_ARGS})
    if not (has_weights or _any(_WEIGHTS_FOLDER, bare) or any(f"{name}/" in names for name in others)):
        raise Incomplete("lacks the model's weights, model.safetensors")
    # With `save_only_model`, there is no optimizer, scheduler or RNG state.
    if not _any(_OPTIMIZER, bare) and ("scheduler.pt" in names or _any(_RNG_STATE, names)):
        raise Incomplete("lacks optimizer.pt: Trainer would resume with a fresh optimizer, and not say so")
    if "optimizer.pt" in names and "scheduler.pt" not in names:
        raise Incomplete("lacks scheduler.pt: Trainer would resume with a fresh optimizer, and not say so")


def rng_ranks(names: Collection[str]) -> set[int]:
    """Return the ranks that have an `rng_state_N.pth`. A single process saves `rng_state.pth` instead."""
    return _numbers(_RNG_STATE, names)


def require_rng_states(names: Collection[str], world_size: int, earlier: Sequence[Collection[str]]) -> None:
    """Raise if a rank did not save its RNG state. Trainer's rank 0 finishes its own files without waiting for that."""
    ranks = rng_ranks(names)
    world_size = max(world_size, max(ranks) + 1, 2)
    try:
        _require("rng_state_{}.pth", range(world_size), ranks)
    except Incomplete as fault:
        if len(ranks) < 2 or world_size % len(ranks) or ranks != set(range(len(ranks))):
            raise Incomplete(f"{fault}: a rank did not finish its save") from None
        # These may be all the ranks of the first node, in a job whose nodes share no disk.
        if any(rng_ranks(theirs) > ranks for theirs in earlier):
            raise Incomplete(f"{fault}, which the checkpoints before it have") from None
        if not earlier:
            raise CannotJudge(f"{fault}: it is unfinished, or those are on another node's disk") from None


def lacks_rng_state(names: Collection[str]) -> bool:
    return "optimizer.pt" in names and not _any(_RNG_STATE, names)


def _require_shards(names: Collection[str]) -> None:
    sets: dict[tuple[str, int, str, int], set[int]] = defaultdict(set)
    for name in names:
        if match := _SHARD.fullmatch(name):
            sets[match[1], len(match[2]), match[3], int(match[4])].add(int(match[2]))
    if not sets or _any(INDEX, names):
        return  # The index decides: some models are numbered from 0, and an old set of shards may be left over.
    for (start, width, end, total), numbers in sets.items():
        first = 0 if 0 in numbers else 1
        start = start.replace("{", "{{").replace("}", "}}")
        _require(f"{start}{{:0{width}}}{end}", range(first, first + total), numbers)
    if "config.json" in names and not _any(_WEIGHTS, names):
        raise Incomplete("lacks the index of its shards, which is written last")


def _require(template: str, wanted: range, present: Collection[int]) -> None:
    if wanted.stop - wanted.start > MAX_SHARDS:
        raise CannotJudge(f"claims more files than the limit of {MAX_SHARDS:,}")
    if absent := [template.format(number) for number in wanted if number not in present]:
        raise Incomplete(f"lacks {listing(absent)}")


def _any(pattern: re.Pattern[str], names: Iterable[str]) -> bool:
    return any(map(pattern.fullmatch, names))


def _numbers(pattern: re.Pattern[str], names: Iterable[str]) -> set[int]:
    return {int(match[1]) for name in names if (match := pattern.fullmatch(name)) and match[1]}
