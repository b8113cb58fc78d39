"""Verify a zip from `torch.save`, `torch.jit.save`, `torch.export.save` or `torch.package`."""

from collections.abc import Iterator

from torchward.findings import Finding
from torchward.formats.damage import LOST_TENSORS_KEY, damaged, partial_copy, repair_fix
from torchward.formats.errors import CannotJudge
from torchward.formats.files.contents import Inventory
from torchward.formats.files.loading_advice import advise_on_devices, advise_on_pickle, wrong_loader
from torchward.formats.json_files import read_names
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.result import CheckResult, Format, Verified, unknown
from torchward.formats.source import Source
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.archive import LOADERS, ArchiveReport, examine

_WRITERS = {"save": "torch.save", "script": "TorchScript", "export": "torch.export", "package": "torch.package"}


def verify_torch_zip(source: Source, path: str, inventory: Inventory) -> CheckResult:
    archive = examine(source, on_pairs=inventory.add_pairs)
    inventory.is_complete = archive.pickle is not None
    inventory.has_weights |= archive.kind not in (None, "save")
    format: Format = "torchscript" if archive.kind == "script" else "torch-zip"
    if archive.fault is not None:
        depth: Verified = "contents" if archive.checksums_failed else "structure"
        repair = repair_fix(path, partial=bool(archive.lost_keys)) if archive.can_be_rebuilt else None
        tensors = _damaged_tensors(source, archive)
        return damaged(path, format, archive.fault, verified=depth, tensors=tensors, repair=repair)
    if archive.kind is None:
        return unknown(path, "is a zip archive, but not one of torch's")
    if archive.doubt is not None:
        return unknown(path, f"fails no checksum, but {archive.doubt}", format)
    what, loader = f"a {_WRITERS[archive.kind]} archive", LOADERS[archive.kind]
    verified: Verified = "contents" if archive.has_checksums else "structure"
    if lost := lost_earlier(source, archive):
        return partial_copy(path, format, verified, loader, lost)
    state = "every checksum matches" if archive.has_checksums else "it is complete, but was saved without checksums"
    findings = tuple(_advise(path, archive, what, loader))
    return CheckResult(path, format, "ok", verified, f"is {what}: {state}", (), loader, findings)


def lost_earlier(source: Source, archive: ArchiveReport) -> list[str]:
    """Return the tensors that `repair --partial` left out when it wrote this file."""
    record = archive.intact.get(LOST_TENSORS_KEY)
    return read_names(zip_records.contents(source, record)) if record else []


def _damaged_tensors(source: Source, archive: ArchiveReport) -> list[str]:
    if not (keys := archive.lost_keys):
        return []
    from torchward.formats.pickle.tensors import tensors_in

    try:
        root = read_pickle(zip_records.contents(source, archive.intact["data.pkl"]), keep=True).root
        return list(dict(tensors_in(root, keys)))
    except CannotJudge:
        return [f"data/{key}" for key in sorted(keys)]


def _advise(path: str, archive: ArchiveReport, what: str, loader: str) -> Iterator[Finding]:
    if archive.kind == "save":
        if path.endswith(".safetensors"):
            yield wrong_loader(path, f"{what}, whatever its name says", f'torch.load(open({path!r}, "rb"))')
        if archive.pickle:
            yield from advise_on_pickle(path, archive.pickle)
        return
    if not path.endswith((".jit", ".torchscript", ".ptl", ".pt2")):
        yield wrong_loader(path, f"{what}, which is not for torch.load", f"{loader}({path!r})")
    if archive.pickle:
        yield from advise_on_devices(path, archive.pickle, loader)
