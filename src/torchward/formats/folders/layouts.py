"""What each framework's checkpoint folder holds, and so what one lacks. All is decided from names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from torchward.formats.discovery.names import is_checkpoint_name, series_of
from torchward.formats.errors import CannotJudge, Incomplete
from torchward.formats.folders import dcp
from torchward.formats.result import listing

MAX_SHARDS = 100_000

Layout = Literal["dcp", "trainer", "accelerate", "deepspeed", "model", "numbered", "unstarted"]
"""`model` is `save_pretrained`'s. `numbered` is anyone's `step_100/`. An `unstarted` one was made and never filled."""

TRAINER_STATE = "trainer_state.json"
TRAINING_ARGS = "training_args.bin"
CONFIGS = frozenset({"config.json", "adapter_config.json", "generation_config.json"})
INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")

_WEIGHTS = re.compile(r"(model|(diffusion_)?pytorch_model|adapter_model)(_\d+)?(\.\w+)?\.(safetensors|bin)")
_SHARD = re.compile(r"(.*model.*-)(\d{1,9})(-of-(\d{1,9})(\.\w+)?\.(?:safetensors|bin))")
_MODEL_STATES = re.compile(r"(?:zero_pp_rank_(\d{1,9})_)?mp_rank_(\d{1,9})_model_states\.pt")
_OPTIM_STATES = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,9})_?mp_rank_(\d{1,9})_optim_states\.pt")
_RANDOM_STATES = re.compile(r"random_states_(\d{1,9})\.pkl")
_RNG_STATE = re.compile(r"rng_state(_\d+)?\.pth")
_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
_OPTIMIZER = re.compile(r".*optimizer.*|global_step\d+")  # Also of FSDP, DeepSpeed, XLA and SageMaker.
_WEIGHTS_FOLDER = re.compile(r"pytorch_model_fsdp.*|global_step\d+")


def framework_layout(folder_name: str, names: Collection[str]) -> Layout | None:
    has_trainer_files = TRAINER_STATE in names or TRAINING_ARGS in names
    resumes = "optimizer.pt" in names or "scheduler.pt" in names or _any(_RNG_STATE, names)
    if has_trainer_files and (resumes or _TRAINER_FOLDER.fullmatch(folder_name)):
        return "trainer"
    saved = [name for name in names if _is_saved_state(name)]
    if _TRAINER_FOLDER.fullmatch(folder_name) and saved and all(map(_RNG_STATE.fullmatch, saved)):
        return "trainer"  # The other ranks got there before the one that saves the model.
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


def could_be_unstarted(visible_names: Collection[str]) -> bool:
    """Whether these are no more than `save_pretrained` writes before the weights."""
    return all(name in CONFIGS or name == "README.md" for name in visible_names)


def require_files(layout: Layout, names: Collection[str]) -> None:
    """Raises `Incomplete` if the names alone show that a file is missing."""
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


def first_states(names: Collection[str]) -> tuple[str | None, str | None]:
    """Of DeepSpeed: one file of model states, and one of optimizer states."""
    return min(filter(_MODEL_STATES.fullmatch, names), default=None), min(
        filter(_OPTIM_STATES.fullmatch, names), default=None
    )


def require_ranks(names: Collection[str], data_ranks: int, model_ranks: int, *, has_zero: bool) -> None:
    """For DeepSpeed, given the world's size from its states. Raises `Incomplete`."""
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
    layout: Layout, names: Collection[str], earlier: Sequence[tuple[Layout | None, Collection[str]]]
) -> None:
    """A folder with no mark of a finished save is held against those before it.

    Raises `Incomplete` or `CannotJudge`.
    """
    layouts = {kind for kind, _ in earlier}
    last_files = {"trainer": TRAINER_STATE, "accelerate": "random_states_0.pkl", "dcp": ".metadata"}
    for kind, last_file in last_files.items():
        if layouts == {kind} and layout != kind and all(_shapes(names) < _shapes(theirs) for _, theirs in earlier):
            raise Incomplete(f"lacks {last_file}, which the checkpoints before it have: the save did not finish")
    if earlier and all(_shapes(names) < _shapes(theirs) for _, theirs in earlier):
        own = _shapes(names)
        fewer = [name for name in earlier[0][1] if _is_saved_state(name) and series_of(name) not in own]
        if fewer:
            raise CannotJudge(f"may be unfinished: it lacks {listing(sorted(fewer))}, unlike the checkpoints before it")


def _shapes(names: Iterable[str]) -> set[str]:
    return {series_of(name) for name in names if _is_saved_state(name) or name in (TRAINER_STATE, ".metadata")}


def _is_saved_state(name: str) -> bool:
    return is_checkpoint_name(name) or name.endswith((".pkl", "/"))


def _require_of_trainer(names: Collection[str]) -> None:
    if TRAINER_STATE not in names:
        raise Incomplete(f"lacks {TRAINER_STATE}, which Trainer writes last: the save did not finish")
    bare = [name.removesuffix("/") for name in names]
    others = [name for name in bare if not (_OPTIMIZER.fullmatch(name) or _RNG_STATE.fullmatch(name))]
    has_weights = any(is_checkpoint_name(name) for name in set(others) - {"scheduler.pt", "scaler.pt", TRAINING_ARGS})
    if not (has_weights or _any(_WEIGHTS_FOLDER, bare) or any(f"{name}/" in names for name in others)):
        raise Incomplete("lacks the model's weights, model.safetensors")
    # With `save_only_model`, there is no optimizer, scheduler or RNG state.
    if not _any(_OPTIMIZER, bare) and ("scheduler.pt" in names or _any(_RNG_STATE, names)):
        raise Incomplete("lacks optimizer.pt: Trainer would resume with a fresh optimizer, and not say so")
    if "optimizer.pt" in names and "scheduler.pt" not in names:
        raise Incomplete("lacks scheduler.pt: Trainer would resume with a fresh optimizer, and not say so")


def lacks_rng_state(names: Collection[str]) -> bool:
    return "optimizer.pt" in names and not _any(_RNG_STATE, names)


def _require_shards(names: Collection[str]) -> None:
    sets: dict[tuple[str, int, str, int], set[int]] = defaultdict(set)
    for name in names:
        if match := _SHARD.fullmatch(name):
            sets[match[1], len(match[2]), match[3], int(match[4])].add(int(match[2]))
    if not sets or _any(INDEX, names):
        return  # The index knows better: some models are numbered from 0, and an old set of shards may lie about.
    for (start, width, end, total), numbers in sets.items():
        first = 0 if 0 in numbers else 1
        _require(
            f"{start.replace('{', '{{').replace('}', '}}')}{{:0{width}}}{end}", range(first, first + total), numbers
        )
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
