"""The verdict on a checkpoint folder, which is as bad as its worst part."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchward.findings.units import count
from torchward.formats.damage import IS_MISSING, damaged, missing, warning
from torchward.formats.discovery.names import is_checkpoint_folder_name, is_passed_over
from torchward.formats.discovery.tree import MAX_DEPTH, Tree, name_of
from torchward.formats.documents import read_json
from torchward.formats.errors import CannotJudge, Fault, Truncated
from torchward.formats.files import verify_path
from torchward.formats.folders import dcp, layouts, shard_index
from torchward.formats.folders.layouts import Layout
from torchward.formats.pickle.objects import Node, as_dict
from torchward.formats.result import CheckResult, Format, Verified, in_progress, unknown
from torchward.formats.source import Meter, Source
from torchward.formats.zip.archive import read_saved
from torchward.storage import locations
from torchward.storage.folders import UNFINISHED

MAX_FINDINGS = 20

_KINDS: dict[Layout | None, tuple[str, str | None]] = {
    "dcp": ("a torch.distributed.checkpoint folder", dcp.LOADER),
    "trainer": ("a Trainer checkpoint", "Trainer.train(resume_from_checkpoint=...)"),
    "accelerate": ("an accelerate checkpoint", "Accelerator.load_state"),
    "deepspeed": ("a DeepSpeed checkpoint", "DeepSpeedEngine.load_checkpoint"),
    "model": ("a saved model", "from_pretrained"),
}


def verify_folder(tree: Tree, folder: str, meter: Meter, share: tuple[int, int] = (0, 1)) -> CheckResult:
    if UNFINISHED in tree.names(folder):
        return replace(in_progress(folder, "folder"), summary="is still being written, or its writer was killed")
    layout = tree.layout(folder)
    if layout is None:
        return unknown(folder, "is a folder, and not a checkpoint itself", "folder")
    format: Format = "dcp" if layout == "dcp" else "folder"
    parts = list(_parts(tree, folder, meter, share, MAX_DEPTH))
    if bad := [part for part in parts if part.is_bad]:
        more = f", and has {count(len(bad) - 1, 'more fault')}" if len(bad) > 1 else ""
        return CheckResult(
            folder,
            format,
            "damaged" if any(part.verdict == "damaged" for part in bad) else "foreign",
            "contents" if any(part.verified == "contents" for part in bad) else "structure",
            _of_part(folder, bad[0]) + more,
            tuple(dict.fromkeys(tensor for part in bad for tensor in part.damaged_tensors)),
            findings=tuple(finding for part in bad[:MAX_FINDINGS] for finding in part.findings),
        )
    good = [part for part in parts if part.verdict == "ok"]
    if doubts := [part for part in parts if part.verdict == "unknown" and (not good or _matters(part, layout))]:
        return unknown(folder, _of_part(folder, doubts[0]), format)
    what, loader = _KINDS.get(layout, ("a folder of checkpoint files", None))
    has_checksums = all(part.verified == "contents" for part in good)
    state = "every checksum matches" if has_checksums else "it is complete, but not all of it has checksums"
    findings = [finding for part in good[:MAX_FINDINGS] for finding in part.findings] if loader is None else []
    if layout == "trainer" and layouts.lacks_rng_state(tree.names(folder)):
        findings.append(warning("checkpoint-incomplete", f"{folder} lacks rng_state.pth: a resumed run will drift."))
    verified: Verified = "contents" if has_checksums else "structure"
    return CheckResult(folder, format, "ok", verified, f"is {what}: {state}", (), loader, tuple(findings))


def _matters(part: CheckResult, layout: Layout) -> bool:
    """A user's own extra file in another format is no reason to doubt a folder."""
    return part.format != "unknown" or (layout != "numbered" and layouts.is_read_on_resume(name_of(part.path)))


def _of_part(folder: str, part: CheckResult) -> str:
    if part.path == folder:
        return part.summary
    name = part.path.removeprefix(folder).lstrip("/" + os.sep)
    return f"lacks {name}" if part.summary == IS_MISSING else f"holds {name}, which {part.summary}"


def _parts(tree: Tree, folder: str, meter: Meter, share: tuple[int, int], depth: int) -> Iterator[CheckResult]:
    layout, names = tree.layout(folder), tree.names(folder)
    members = tree.members(folder)
    indexed: Collection[str] = ()
    try:
        if layout is not None:
            shards = shard_index.read_indexes(folder, names)
            yield from shard_index.missing_tensors(folder, shards)
            indexed = shards.keys() - {member.name for member in members}
            yield from _documents(folder, names)
            _require_whole(tree, folder, layout)
        if layout == "dcp":
            yield from dcp.verify_dcp(folder, names, meter, share)
    except Fault as fault:
        yield damaged(folder, "folder", fault)
    except CannotJudge as reason:
        yield unknown(folder, reason, "folder")
    for name in indexed:
        with suppress(FileNotFoundError, NotADirectoryError):
            yield verify_path(locations.join(folder, name), meter)
    for member in members:
        if not member.is_folder:
            result = verify_path(member.path, meter)
            yield _without_repair(result) if result.is_bad else result
        elif depth:
            yield from _parts(tree, member.path, meter, share, depth - 1)


def _without_repair(result: CheckResult) -> CheckResult:
    """A framework would resume from a partly repaired file as if it were whole."""
    findings = (
        replace(f, fixes=tuple(x for x in f.fixes if "--partial" not in (x.command or ""))) for f in result.findings
    )
    return replace(result, findings=tuple(findings))


def _require_whole(tree: Tree, folder: str, layout: Layout) -> None:
    names = tree.names(folder)
    layouts.require_files(layout, [name for name in names if not is_passed_over(name)])
    if layout == "deepspeed":
        _require_ranks(folder, names)
    if layout not in ("trainer", "dcp") and is_checkpoint_folder_name(name_of(folder)):
        earlier = [(tree.layout(path), tree.names(path)) for path in tree.earlier(folder)]
        layouts.compare_with_earlier(layout, names, earlier)


def _require_ranks(folder: str, names: Collection[str]) -> None:
    model, optimizer = (
        _saved_dict(locations.join(folder, name)) if name else {} for name in layouts.first_states(names)
    )
    # One count, or one for each group of parameters. It is less than the world's size where shards are replicated.
    counts = as_dict(optimizer.get("optimizer_state_dict")).get("partition_count", model.get("dp_world_size"))
    data_ranks = _largest(counts.items if isinstance(counts, Node) else [counts])
    has_zero = model.get("param_shapes") is not None
    layouts.require_ranks(names, data_ranks, _largest([model.get("mp_world_size")]), has_zero=has_zero)


def _largest(values: list[object]) -> int:
    return max((value for value in values if type(value) is int), default=0)


def _saved_dict(path: str) -> dict[str, Any]:
    with suppress(Fault, FileNotFoundError), locations.open_read(path) as file:  # Its own verdict tells of those.
        return as_dict(read_saved(Source(file)))
    return {}


def _documents(folder: str, names: Collection[str]) -> Iterator[CheckResult]:
    """A result for each file of settings or state that is not JSON, as when the disk filled while it was written."""
    for name in sorted({layouts.TRAINER_STATE, *layouts.CONFIGS}.intersection(names)):
        path = locations.join(folder, name)
        try:
            with locations.open_read(path) as file, suppress(CannotJudge):
                source = Source(file)
                if not source.read(max(0, source.size - 64), 64).rstrip().endswith(b"}"):
                    raise Truncated(f"is cut short at byte {source.size:,}" if source.size else "is empty")
                read_json(source)
        except FileNotFoundError:
            yield missing(path)
        except Fault as fault:
            yield damaged(path, "unknown", fault)
