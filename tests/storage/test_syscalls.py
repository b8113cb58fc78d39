import ast

from tests.support.processes import ROOT

SOURCE = ROOT / "src" / "torchward"
CHANGES_A_DISK = {
    "os": "chmod fchmod fchown fsync ftruncate link makedirs mkdir remove rename replace rmdir symlink unlink utime",
    "shutil": "copy copy2 copyfile copytree move rmtree",
}
# These make the job's own calls for it, or change a file in memory.
EXEMPT = ("resume/files/", "guard/stdio.py", "guard/frameworks/accelerate.py", "guard/loaders/semaphores.py")


def test_every_change_to_a_disk_goes_through_syscalls():
    forbidden = {f"{module}.{name}" for module, names in CHANGES_A_DISK.items() for name in names.split()}
    found = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in forbidden
    }
    assert {path for path in found if not path.startswith(EXEMPT)} == {"storage/syscalls.py"}
