"""Download all that the platform tests need, ahead of them: `python -m tests.platforms.download`."""

import importlib
from pathlib import Path

from tests.platforms.prerequisites import DOWNLOADS

if __name__ == "__main__":
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        if path != Path(__file__) and "@cached" in path.read_text():
            parts = path.relative_to(Path(__file__).parent).with_suffix("").parts
            importlib.import_module(".".join(["tests.platforms", *parts]))
    for download in DOWNLOADS:
        print(download(), flush=True)
