"""Run train.py into a real failed save, without torchward and then with it.

The fault is a limit on file size (`ulimit -f`), which needs no root. To PyTorch it looks just like a full disk.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOM = 1_000_000
PLAIN = "python train.py model.pt"
RUNS = {"Without torchward": PLAIN, "With torchward": f"torchward run -- {PLAIN}"}


def say(text):
    print(
        f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else f"\n{text}", flush=True
    )


def take_the_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))


def shell(command, *, short_of_room=False):
    print(f"$ {command}", flush=True)
    return subprocess.run(command.split(), preexec_fn=take_the_room if short_of_room else None).returncode


def fail_and_resume(title, command):
    """Returns whether the job could go on after the failed save."""
    shutil.copy("epoch-2.pt", "model.pt")
    say(f"{title}: the job goes on to epoch 3, but only 1 MB of its 3 MB checkpoint can be written.")
    if shell(f"{command} 3", short_of_room=True) == 0:
        sys.exit("The save did not fail, so there is nothing to show.")
    say(f"{title}: there is room again, and the job is started again.")
    return shell(f"{command} 3") == 0


def main():
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = Path(__file__).resolve().with_name("train.py")
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        os.chdir(folder)
        shutil.copy(script, folder)
        say("A job trains for two epochs, and saves each.")
        if shell(f"{PLAIN} 2"):
            sys.exit("The job did not run.")
        os.rename("model.pt", "epoch-2.pt")
        results = {title: fail_and_resume(title, command) for title, command in RUNS.items()}
    for title, resumed in results.items():
        say(f"{title}: {'the checkpoint was kept, and the job resumed' if resumed else 'the checkpoint was lost'}.")
    sys.exit(not results["With torchward"])


if __name__ == "__main__":
    main()
