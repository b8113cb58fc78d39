import gc
import os
import warnings
import zipfile

import pytest
import torch

from tests.guard.jobs import MB, forked, limit_file_size, printed, protect, tmpfs

pytestmark = pytest.mark.filterwarnings("ignore")


def scripted(width):
    program = torch.jit.trace(torch.nn.Linear(width, width), torch.ones(width))
    return lambda path: torch.jit.save(program, path, _extra_files={"note": "x"})


def exported(width):
    program = torch.export.export(torch.nn.Linear(width, width), (torch.ones(width),))
    return lambda path: torch.export.save(program, path, extra_files={"note": "x"})


@pytest.fixture(scope="module", params=[scripted, exported])
def saves(request):
    """Functions that save a small program and one of 4 MiB."""
    return request.param(4), request.param(1024)


@forked
def test_a_program_is_saved_with_torchs_names_and_sizes(tmp_path, saves):
    def records():
        saves[0](tmp_path / "model.pt2")
        return [(record.filename, record.file_size) for record in zipfile.ZipFile(tmp_path / "model.pt2").infolist()]

    gc.collect()  # What TorchScript writes depends on how many references its tensors have.
    stock = records()
    protect()
    assert records() == stock


@pytest.mark.parametrize("cause", ["disk-full", "file-too-large"])
@forked
def test_a_failed_save_raises_with_its_cause_and_keeps_the_old_program(tmp_path, saves, cause):
    path = tmpfs(tmp_path / "disk", "size=2m") / "model.pt2"
    if cause == "file-too-large":
        limit_file_size(MB)
    protect()
    saves[0](path)
    old = path.read_bytes()
    by_zipfile = "exported" in saves[1].__qualname__ and torch.__version__ < "2.8"  # Plain torch raises the same.
    with pytest.raises(OSError if by_zipfile else RuntimeError) as caught:
        saves[1](path)
    assert f"{cause} (certain)" in printed(caught.value)
    assert (path.read_bytes(), os.listdir(path.parent)) == (old, ["model.pt2"])


@forked
def test_a_program_that_fits_only_in_the_old_ones_place_is_saved(tmp_path, saves):
    path = tmpfs(tmp_path / "disk", "size=6m") / "model.pt2"
    protect()
    for _ in range(2):
        saves[1](path)
    assert zipfile.ZipFile(path).testzip() is None


@forked
def test_a_save_inside_a_compiled_function_does_not_have_the_guard_traced(tmp_path):
    def step(tensor):
        torch.save(tensor * 2, path)

    path = str(tmp_path / "a.pt")
    protect()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", UserWarning)
        torch.compile(step, backend="eager")(torch.ones(1))
    assert (torch.load(path).item(), [str(warning.message) for warning in seen]) == (2, [])


@forked
def test_a_program_spills(tmp_path, saves, spill):
    path = tmpfs(tmp_path / "disk", "size=1m") / "model.pt2"
    protect(spill_dir=spill)
    saves[1](path)
    assert path.is_symlink() and zipfile.ZipFile(path).testzip() is None
