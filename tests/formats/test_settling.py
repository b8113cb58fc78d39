import subprocess
import sys

from tests.formats import samples
from torchward import formats
from torchward.formats.discovery import in_progress
from torchward.host.disks.writers import writing

GOOD = samples.zip_bytes(samples.training_state())
HOLD = "import sys; file = open(sys.argv[1], sys.argv[2]); print(flush=True); sys.stdin.read()"


def test_a_cut_file_is_in_progress_for_as_long_as_its_writer_lives(tmp_path):
    (tmp_path / "step_1").mkdir()
    path = tmp_path / "step_1" / "model.pt"
    path.write_bytes(GOOD[:999])
    for mode, verdict in (("ab", "in-progress"), ("rb", "damaged")):
        with subprocess.Popen(
            [sys.executable, "-c", HOLD, path, mode], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as job:
            job.stdout.readline()
            assert [formats.verify(each).verdict for each in (path, path.parent)] == [verdict] * 2
            job.kill()
        assert formats.verify(path).verdict == "damaged"


def test_a_marked_folder_is_in_progress_even_if_it_looks_whole(tmp_path):
    (tmp_path / "step_1").mkdir()
    with writing(str(tmp_path / "step_1")):
        assert [result.verdict for result in formats.check(tmp_path)] == ["in-progress"]
        (tmp_path / "step_1/model.pt").write_bytes(GOOD)
        assert formats.latest(tmp_path) is None
    assert formats.latest(tmp_path) == str(tmp_path / "step_1")


def test_a_folder_whose_writer_was_between_two_files_is_looked_at_again(tmp_path, monkeypatch):
    (tmp_path / "step_1").mkdir()
    monkeypatch.setattr(in_progress, "_wait", lambda *_: (tmp_path / "step_1/model.pt").write_bytes(GOOD))
    assert formats.verify(tmp_path / "step_1").verdict == "ok"


def test_a_file_that_keeps_growing_is_in_progress_although_no_writer_is_seen(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(GOOD[:999])
    [result] = formats.check(path, lambda *_: path.write_bytes(GOOD[: path.stat().st_size + 1]))
    assert result.verdict == "in-progress"
