import sys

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
