"""A stand-in for the resume engine, so that the handling of files can be tested without torch.

Run it as `python engine.py SCRIPT`. The script gets `steps`, and `PLAN` in the environment says what happens when.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

from torchward.guard import activation, imports, open_hook
from torchward.resume import files

PLAN = json.loads(os.environ["PLAN"])
SNAPSHOT = Path(PLAN["folder"], "snapshot.json")
saved = json.loads(SNAPSHOT.read_text()) if SNAPSHOT.exists() else None


def steps(count, first=lambda: None):
    """Yield the steps. `first` is the code at the top of the epoch, which runs again while the job catches up."""
    files.loop_started(saved and saved["files"])
    first()
    if saved:
        files.reached_snapshot(saved["files"])
    for step in range(saved["step"] if saved else 0, count):
        if saved and step == saved["step"] + 3:
            if PLAN.get("refuse"):
                files.refuse()
                os._exit(125)
            files.accept(saved["files"])
        if step == PLAN.get("snapshot"):
            SNAPSHOT.write_text(json.dumps({"step": step, "files": files.capture()}))
        if step == PLAN.get("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        yield step


def start():
    activation.activate()
    captured = saved and saved["files"]
    files.start(
        PLAN["folder"], PLAN["attempt"], bool(saved), captured, open_hook=open_hook, when_imported=imports.when_imported
    )


if __name__ == "__main__":
    if PLAN.get("plain"):
        runpy.run_path(sys.argv[1], {"steps": lambda count, first=lambda: None: (first(), range(count))[1]}, "__main__")
    else:
        start()
        runpy.run_path(sys.argv[1], {"steps": steps}, "__main__")
