import sys

import pytest

from tests.support.processes import run

CELLS = """%load_ext torchward
open("no/such/folder/a.pt", "wb")
print("a bug follows")
1 / 0
%unload_ext torchward
raise MemoryError
"""


def test_a_cell_that_fails_of_its_machine_gets_the_finding_under_it(tmp_path):
    shell = f'exec "{sys.executable}" -u -m IPython --simple-prompt --no-banner --colors=nocolor 2>&1'
    output = run("sh", "-c", shell, input=CELLS, cwd=tmp_path, env={"IPYTHONDIR": tmp_path}).stdout
    first_cell, later_cells = output.split("a bug follows")
    assert first_cell.index("FileNotFoundError") < first_cell.index("torchward: missing-directory")
    assert "mkdir -p no/such/folder" in first_cell
    assert "ZeroDivisionError" in later_cells and "MemoryError" in later_cells and "torchward:" not in later_cells


FULL_DISK_CELLS = """%load_ext torchward
import torch; loss, net = torch.nn.MSELoss(), torch.nn.Linear(600, 600)
torch.save(net.state_dict(), "disk/last.pt")
print("a log follows", __import__("torchward").explain("OSError: [Errno 28] No space left on device")[0].fixes)
"""


@pytest.mark.slow
def test_a_failed_save_is_told_once_where_to_save_the_model_that_is_still_in_memory(mounts, tmp_path):
    mounts.tmpfs(tmp_path / "disk", "size=1m")
    (tmp_path / "last.pt").write_text("another checkpoint")
    shell = f'exec "{sys.executable}" -u -m IPython --simple-prompt --no-banner --colors=nocolor 2>&1'
    output = mounts.run("sh", "-c", shell, input=FULL_DISK_CELLS, cwd=tmp_path, env={"IPYTHONDIR": tmp_path}).stdout
    failed_cell, other_log = output.split("a log follows")
    assert failed_cell.count("1. Your model is still in memory") == 1
    assert f"torch.save(net.state_dict(), '{tmp_path}/last-2.pt')" in failed_cell
    assert "holds only 1.0 MB in all" in failed_cell and "torchward run" not in failed_cell
    assert "df -h" in other_log and "in memory" not in other_log
