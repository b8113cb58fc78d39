"""The verdict on a zip: from `torch.save`, `torch.jit.save`, `torch.export.save` or `torch.package`."""

from collections.abc import Iterator

from torchward.findings import Finding
from torchward.formats.damage import damaged, repair_fix
from torchward.formats.errors import CannotJudge
from torchward.formats.loading_advice import advise_on_devices, advise_on_pickle, wrong_loader
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.result import CheckResult, Format, unknown
from torchward.formats.source import Source
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.archive import LOADERS, Archive, examine

_MAKERS = {"save": "torch.save", "script": "TorchScript", "export": "torch.export", "package": "torch.package"}


def verify_zip(source: Source, path: str) -> CheckResult:
    archive = examine(source)
    format: Format = "torchscript" if archive.kind == "script" else "torch-zip"
    if archive.fault is not None:
        return damaged(
            path,
            format,
            archive.fault,
            verified="contents" if archive.checksums_failed else "structure",
            tensors=lost_tensors(source, archive),
            repair=repair_fix(path, partial=bool(lost_keys(archive))) if archive.can_be_rebuilt else None,
        )
    if archive.kind is None:
        return unknown(path, "is a zip archive, but not one of torch's")
    if archive.doubt is not None:
        return unknown(path, f"fails no checksum, but {archive.doubt}", format)
    what, loader = f"a {_MAKERS[archive.kind]} archive", LOADERS[archive.kind]
    checksums = "every checksum matches" if archive.has_checksums else "it is complete, but was saved without checksums"
    return CheckResult(
        path,
        format,
        "ok",
        "contents" if archive.has_checksums else "structure",
        f"is {what}: {checksums}",
        load_with=loader,
        findings=tuple(_advise(path, archive, what, loader)),
    )


def lost_keys(archive: Archive) -> set[str]:
    """The storages that the pickle names, and that are not intact. An empty one has nothing to lose."""
    storages = archive.pickle.storages if archive.pickle else {}
    keys = (name.removeprefix("data/") for name in archive.lost if name.startswith("data/"))
    return {key for key in keys if key in storages and storages[key].size}


def lost_tensors(source: Source, archive: Archive) -> list[str]:
    if not (keys := lost_keys(archive)):
        return []
    from torchward.formats.pickle.tensors import tensors_in

    try:
        root = read_pickle(zip_records.contents(source, archive.intact["data.pkl"]), keep=True).root
        return list(dict.fromkeys(tensor.name for tensor in tensors_in(root, keys)))
    except CannotJudge:
        return [f"data/{key}" for key in sorted(keys)]


def _advise(path: str, archive: Archive, what: str, loader: str) -> Iterator[Finding]:
    if archive.kind != "save":
        if not path.endswith((".jit", ".torchscript", ".ptl", ".pt2")):
            yield wrong_loader(path, f"{what}, which is not for torch.load", f"{loader}({path!r})")
    elif path.endswith(".safetensors"):
        yield wrong_loader(path, f"{what}, whatever its name says", f'torch.load(open({path!r}, "rb"))')
    if archive.pickle is not None:
        if archive.kind == "save":
            yield from advise_on_pickle(path, archive.pickle)
        else:
            yield from advise_on_devices(path, archive.pickle, loader)
