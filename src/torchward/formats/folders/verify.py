"""Give the verdict on a checkpoint folder, which is that of its worst file."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchward.findings.units import count
from torchward.formats.damage import damaged, missing_file, repair_fix, warning
from torchward.formats.discovery.names import is_checkpoint_folder_name
from torchward.formats.discovery.tree import MAX_DEPTH, FolderTree, holds_together, name_of
from torchward.formats.errors import CannotJudge, FormatFault, Truncated
from torchward.formats.files.verify import verify_path
from torchward.formats.folders import dcp, layouts, shard_index
from torchward.formats.folders.layouts import FolderLayout
from torchward.formats.json_files import read_json
from torchward.formats.pickle.objects import Node, as_dict
from torchward.formats.result import CheckResult, Format, Verified, in_progress, unknown
from torchward.formats.source import ReadPass, open_source
from torchward.formats.zip.archive import read_saved
from torchward.storage import locations
from torchward.storage.folders import is_marked_unfinished

MAX_FINDINGS = 20

_KINDS: dict[FolderLayout | None, tuple[str, str | None]] = {
    "dcp": ("a torch.distributed.checkpoint folder", dcp.LOADER),
    "trainer": ("a Trainer checkpoint", "Trainer.train(resume_from_checkpoint=...)"),
    "accelerate": ("an accelerate checkpoint", "Accelerator.load_state"),
    "deepspeed": ("a DeepSpeed checkpoint", "DeepSpeedEngine.load_checkpoint"),
    "model": ("a saved model", "from_pretrained"),
}


def verify_folder(tree: FolderTree, folder: str, read_pass: ReadPass, share: tuple[int, int] = (0, 1)) -> CheckResult:
    """List `folder` afresh and verify its files. `share` is as for `formats.verify`."""
    tree.forget(folder)
    if is_marked_unfinished(tree.names(folder)):
        return in_progress(folder, "folder", "is still being written, or its writer was killed")
    layout = tree.layout(folder)
    if layout is None:
        return unknown(folder, "is a folder, and not a checkpoint itself", "folder")
    parts = list(_parts(tree, folder, read_pass, share, MAX_DEPTH))
    state = _read_object(folder, layouts.TRAINER_STATE) if layout == "trainer" else {}
    steps = [state.get("global_step"), *(part.step for part in parts if part.holds_model is not False)]
    return replace(
        _combine(tree, folder, layout, parts),
        holds=holds_together(layout, [part.holds for part in parts]),
        step=next((step for step in steps if type(step) is int), None),
        epoch=next((part.epoch for part in parts if part.epoch is not None), None),
    )


def _combine(tree: FolderTree, folder: str, layout: FolderLayout, parts: list[CheckResult]) -> CheckResult:
    format: Format = "dcp" if layout == "dcp" else "folder"
    if bad := [part for part in parts if part.is_bad]:
        more = f", and has {count(len(bad) - 1, 'more fault')}" if len(bad) > 1 else ""
        return CheckResult(
            folder,
            format,
            "damaged" if any(part.verdict == "damaged" for part in bad) else "foreign",
            "contents" if any(part.verified == "contents" for part in bad) else "structure",
            _summary_of_part(folder, bad[0]) + more,
            tuple(dict.fromkeys(tensor for part in bad for tensor in part.damaged_tensors)),
            findings=tuple(finding for part in bad[:MAX_FINDINGS] for finding in part.findings),
        )
    if partial := next((part for part in parts if part.verdict == "partial"), None):
        return replace(partial, path=folder, format=format, summary=_summary_of_part(folder, partial), load_with=None)
    good = [part for part in parts if part.verdict == "ok"]
    if doubts := [part for part in parts if part.verdict == "unknown" and (not good or _casts_doubt(part, layout))]:
        return unknown(folder, _summary_of_part(folder, doubts[0]), format)
    what, loader = _KINDS.get(layout, ("a folder of checkpoint files", None))
    has_checksums = all(part.verified == "contents" for part in good)
    state = "every checksum matches" if has_checksums else "it is complete, but not all of it has checksums"
    findings = [finding for part in good[:MAX_FINDINGS] for finding in part.findings] if loader is None else []
    if layout == "trainer" and layouts.lacks_rng_state(tree.names(folder)):
        findings.append(warning("checkpoint-incomplete", f"{folder} lacks rng_state.pth: a resumed run will drift."))
    verified: Verified = "contents" if has_checksums else "structure"
    return CheckResult(folder, format, "ok", verified, f"is {what}: {state}", (), loader, tuple(findings))


def _casts_doubt(part: CheckResult, layout: FolderLayout) -> bool:
    """Whether an `unknown` file casts doubt on its folder. A user's own extra file in another format does not."""
    is_other_format = part.format in ("unknown", "pickle", "joblib", "npy", "npz", "zip")
    return not is_other_format or (layout != "numbered" and layouts.is_read_on_resume(name_of(part.path)))


def _summary_of_part(folder: str, part: CheckResult) -> str:
    if part.path == folder:
        return part.summary
    name = part.path.removeprefix(folder).lstrip("/" + os.sep)
    return f"holds {name}, which {part.summary}"


def _parts(
    tree: FolderTree, folder: str, read_pass: ReadPass, share: tuple[int, int], depth: int
) -> Iterator[CheckResult]:
    """Yield a result for each file of a folder, and for each fault of the folder as a whole."""
    layout, names = tree.layout(folder), tree.names(folder)
    members = tree.members(folder)
    indexed: Collection[str] = ()
    try:
        if layout is not None:
            shards = shard_index.read_indexes(folder, names)
            yield from shard_index.missing_tensors(folder, shards)
            indexed = shards.keys() - {member.name for member in members}
            yield from _damaged_json(folder, names)
            _require_whole(tree, folder, layout)
        if layout == "dcp":
            yield from dcp.verify_dcp(folder, names, read_pass, share)
    except FormatFault as fault:
        yield damaged(folder, "folder", fault)
    except CannotJudge as reason:
        yield unknown(folder, reason, "folder")
    for name in indexed:
        with suppress(FileNotFoundError, NotADirectoryError):
            yield verify_path(locations.join(folder, name), read_pass)
    for member in members:
        if not member.is_folder:
            result = verify_path(member.path, read_pass)
            yield _without_partial_repair(result) if result.is_bad else result
        elif depth:
            yield from _parts(tree, member.path, read_pass, share, depth - 1)


def _without_partial_repair(result: CheckResult) -> CheckResult:
    """Drop the advice to repair in part, because a framework would resume from such a file as if it were whole."""
    unwanted = repair_fix(result.path, partial=True)
    findings = (replace(f, fixes=tuple(fix for fix in f.fixes if fix != unwanted)) for f in result.findings)
    return replace(result, findings=tuple(findings))


def _require_whole(tree: FolderTree, folder: str, layout: FolderLayout) -> None:
    """Raise `Incomplete` if the folder lacks a file, and `CannotJudge` if it may."""
    names = tree.names(folder)
    layouts.require_files(layout, names)
    if layout == "deepspeed":
        _require_deepspeed_ranks(folder, names)
    if layout == "trainer" and layouts.rng_ranks(names):
        _require_trainer_ranks(tree, folder)
    if layout not in ("trainer", "dcp") and is_checkpoint_folder_name(name_of(folder)):
        earlier = [(tree.layout(path), tree.names(path)) for path in tree.earlier(folder)]
        layouts.compare_with_earlier(layout, names, earlier)
        if not earlier and _may_be_unfinished_first_save(tree, folder):
            raise CannotJudge("holds a model and no trainer_state.json: Trainer's first save may not have finished")


def _may_be_unfinished_first_save(tree: FolderTree, folder: str) -> bool:
    """Whether nothing shows that a `checkpoint-N` with only a model comes from a script's own `save_pretrained`."""

    def has_only_weights(path: str) -> bool:
        is_plain = tree.layout(path) in ("model", "numbered")
        return is_plain and layouts.is_trainer_name_with_only_weights(name_of(path), tree.names(path))

    if not has_only_weights(folder) or any(e.is_folder and has_only_weights(e.path) for e in tree.neighbours(folder)):
        return False
    # Since transformers 5, Trainer sets the model's `use_cache`, to False by default, and that is saved.
    config = _read_object(folder, "config.json")
    major_version = str(config.get("transformers_version")).partition(".")[0]
    return not major_version.isdecimal() or major_version in ("2", "3", "4") or config.get("use_cache") is False


def _require_trainer_ranks(tree: FolderTree, folder: str) -> None:
    arguments = _attributes(_read_saved(locations.join(folder, layouts.TRAINING_ARGS)))
    if arguments.get("save_on_each_node") is not True:
        world_size = _largest([_attributes(arguments.get("distributed_state")).get("num_processes")])
        layouts.require_rng_states(tree.names(folder), world_size, [tree.names(path) for path in tree.earlier(folder)])


def _require_deepspeed_ranks(folder: str, names: Collection[str]) -> None:
    model, optimizer = (
        as_dict(name and _read_saved(locations.join(folder, name))) for name in layouts.first_deepspeed_states(names)
    )
    # This is one count, or one for each group of parameters. It is below the world size if shards are replicated.
    counts = as_dict(optimizer.get("optimizer_state_dict")).get("partition_count", model.get("dp_world_size"))
    data_ranks = _largest(counts.items if isinstance(counts, Node) else [counts])
    has_zero = model.get("param_shapes") is not None
    layouts.require_deepspeed_ranks(names, data_ranks, _largest([model.get("mp_world_size")]), has_zero=has_zero)


def _largest(values: list[object]) -> int:
    return max((value for value in values if type(value) is int), default=0)


def _attributes(value: object) -> dict[str, Any]:
    return as_dict(value.states[0]) if isinstance(value, Node) and value.states else {}


def _read_saved(path: str) -> object:
    """Return the inert object in a torch file, or None if it is damaged, which the file's own check reports."""
    with suppress(FormatFault, FileNotFoundError), open_source(path) as source:
        return read_saved(source)
    return None


def _read_object(folder: str, name: str) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if there is none."""
    with suppress(FormatFault, CannotJudge, FileNotFoundError), open_source(locations.join(folder, name)) as source:
        if isinstance(value := read_json(source), dict):
            return value
    return {}


def _damaged_json(folder: str, names: Collection[str]) -> Iterator[CheckResult]:
    """Yield a result for each settings file that is not valid JSON, as when the disk filled while it was written."""
    for name in sorted({layouts.TRAINER_STATE, *layouts.CONFIGS}.intersection(names)):
        path = locations.join(folder, name)
        try:
            with open_source(path) as source, suppress(CannotJudge):
                if not source.read(max(0, source.size - 64), 64).rstrip().endswith(b"}"):
                    raise Truncated(f"is cut short at byte {source.size:,}" if source.size else "is empty")
                read_json(source)
        except FileNotFoundError:
            yield missing_file(folder, name)
        except FormatFault as fault:
            yield damaged(path, "unknown", fault)
