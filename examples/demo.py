"""Show torchward on two ordinary scripts and two real faults.

1. classify.py, which has no resume code, is stopped by SIGTERM and continues under `torchward run --resume`.
2. train.py runs into a failed save, without torchward and then with it. The fault is a limit on file size
   (`ulimit -f`), which needs no root. To PyTorch it looks just like a full disk.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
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


def last_line_of(command, *, stop_after=None):
    """Run a command and show its output. It gets SIGTERM just after it has printed `stop_after`."""
    print(f"$ {command}", flush=True)
    line = ""
    with subprocess.Popen(command.split(), stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            print(line, end="", flush=True)
            if stop_after and line.startswith(stop_after):
                time.sleep(0.05)
                job.terminate()
    return line.strip()


def show_resume():
    """Returns whether the resumed job ended with the same weights as an unbroken one."""
    say("A script with no resume code runs to its end.")
    unbroken = last_line_of("python classify.py")
    say("The same script runs under torchward, and gets SIGTERM in its third epoch.")
    command = "torchward run --resume state -- python classify.py"
    last_line_of(command, stop_after="epoch 2:")
    say("The same command continues it.")
    is_same = unbroken.startswith("weights:") and last_line_of(command) == unbroken
    say(f"The resumed job ended with {'the same' if is_same else 'OTHER'} weights, compared bit for bit.")
    return is_same


def show_failed_save():
    """Returns whether torchward kept the checkpoint."""
    say("Another job trains for two epochs, and saves each.")
    if shell(f"{PLAIN} 2"):
        sys.exit("The job did not run.")
    os.rename("model.pt", "epoch-2.pt")
    results = {title: fail_and_resume(title, command) for title, command in RUNS.items()}
    for title, resumed in results.items():
        say(f"{title}: {'the checkpoint was kept, and the job resumed' if resumed else 'the checkpoint was lost'}.")
    return results["With torchward"]


def main():
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Models this small are slower on several threads.
    examples = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        os.chdir(folder)
        for name in ("classify.py", "train.py"):
            shutil.copy(examples / name, folder)
        results = [show_resume(), show_failed_save()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
