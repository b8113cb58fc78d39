"""Repair a file by writing a loadable copy of it."""

from collections.abc import Callable
from dataclasses import dataclass

from torchward.formats.checking import verify
from torchward.formats.errors import CannotJudge, FormatFault
from torchward.formats.repair.salvage import Salvage, salvage_legacy, salvage_safetensors, salvage_zip
from torchward.formats.result import CheckResult
from torchward.formats.source import ReadPass, Source, open_source
from torchward.storage.files.commit import commit

_SALVAGERS = {
    "torch-zip": salvage_zip,
    "torchscript": salvage_zip,
    "torch-legacy": salvage_legacy,
    "safetensors": salvage_safetensors,
}


@dataclass(frozen=True)
class RepairOutcome:
    """What `repair` did. `result` is the verdict on the original. If nothing was written, `refusal` says why."""

    result: CheckResult
    lost_tensors: tuple[str, ...] = ()
    load_with: str | None = None
    refusal: str | None = None
    needs_partial: bool = False


def repair(
    path: str, output: str, *, partial: bool, progress: Callable[[int, int | None], None] | None = None
) -> RepairOutcome:
    """Write what is intact in `path` to `output`, which must be another file. Raises `OSError` if it cannot read."""
    result = verify(path)
    if result.verdict == "in-progress" or (result.verdict != "ok" and result.format not in _SALVAGERS):
        return RepairOutcome(result, refusal=f"it {result.summary}")
    with open_source(path, ReadPass(progress)) as source:
        try:
            salvage = _copy(source, result) if result.verdict == "ok" else _SALVAGERS[result.format](source)
            if salvage.lost_tensors and not partial:
                return RepairOutcome(result, salvage.lost_tensors, refusal="tensors would be lost", needs_partial=True)
            if failure := _write(salvage, output):
                return RepairOutcome(result, salvage.lost_tensors, refusal=failure)
        except (FormatFault, CannotJudge) as reason:
            return RepairOutcome(result, result.damaged_tensors, refusal=f"it {reason}")
    return RepairOutcome(result, salvage.lost_tensors, salvage.load_with)


def _copy(source: Source, result: CheckResult) -> Salvage:
    return Salvage((), result.load_with or "", lambda file: file.writelines(source.chunks(0, source.size)))


def _write(salvage: Salvage, output: str) -> str | None:
    """Write the copy atomically. If that fails, return the reason."""
    try:
        with commit(output) as temporary, open(temporary.fd, "wb", closefd=False) as file:
            salvage.write(file)
    except OSError as error:
        return f"{output}: {error.strerror or error}"
    return None
