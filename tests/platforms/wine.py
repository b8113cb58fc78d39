"""Windows Python, with torch, under Debian's wine."""

import shutil
import sys

from tests.platforms.namespaces import Namespaces
from tests.platforms.prerequisites import cached, call, create_conda_environment, unpack_debian
from tests.support.processes import ROOT

WINE = "/usr/lib/wine/wine64"


@cached
def wine_root(folder):
    unpack_debian(folder, "wine64", "wine")
    # The package's install script would have marked this library as one of wine's own.
    library = bytearray((folder / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
    library[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
    (folder / "usr/lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll").write_bytes(library)


@cached
def windows_python(folder):
    create_conda_environment(folder, "--platform", "win-64", "python=3.11", env={"CONDA_OVERRIDE_WIN": "10"})
    packages = ["click", "colorama", "jinja2", "psutil", "rich", "webencodings", "zlib-ng", "numpy<2", "torch==2.13.0"]
    packages += ["filelock", "fsspec", "mpmath", "networkx", "sympy", "typing-extensions"]
    packages += ["markdown-it-py", "markupsafe", "mdurl", "pygments"]
    target = ["--target", folder / "Lib/site-packages", "--platform", "win_amd64", "--python-version", "3.11"]
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:", *target, *packages)


class Windows:
    """A Windows machine whose drive Z: is this one's root. It ends with its namespaces."""

    def __init__(self, home):
        root, self.python = wine_root(), windows_python() / "python.exe"
        (home / "prefix").mkdir()
        self.namespaces = Namespaces(
            {
                "HOME": home,
                "KMP_AFFINITY": "disabled",  # Wine lacks a call that torch's OpenMP would make.
                "LD_LIBRARY_PATH": root / "lib/x86_64-linux-gnu",
                "PYTHONPATH": windows_path(ROOT / "src"),
                "PYTHONPYCACHEPREFIX": windows_path(self.python.parent / "bytecode"),
                "TMPDIR": "/run",
                "WINEDEBUG": "-all",
                "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
                "WINEPATH": ";".join(windows_path(self.python.parent / part) for part in ("", "Library/bin")),
                "WINEPREFIX": home / "prefix",
                "WINESERVER": "/usr/lib/wine/wineserver64",
            }
        )
        self.namespaces.overlay(root / "usr")
        # Wine's services start with the first program, and would keep its pipes open.
        self.namespaces.shell(
            f"mount -t tmpfs tmpfs /run; exec >{home}/boot.log 2>&1; $WINESERVER -p; {WINE} winecfg -v win10"
        )
        self._home = home

    def run(self, *arguments, python=None, **options):
        """Run Python with these arguments."""
        return self.namespaces.run(WINE, python or self.python, *arguments, input="", **options)

    def close(self):
        self.namespaces.close()
        shutil.rmtree(self._home / "prefix")


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")
