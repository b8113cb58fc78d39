"""Runs in the guest. It reads requests from one serial port, and answers each with a line of JSON."""

import importlib
import json
import os
import subprocess
import sys
import traceback


def shell(script):
    done = subprocess.run(["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return {"returncode": done.returncode, "stdout": done.stdout, "stderr": done.stderr}


def serve(answers):
    """Each function runs in a fork of its own. Its module is imported here, so only the first call waits for torch."""
    print(json.dumps({"result": "ready"}), file=answers, flush=True)
    for line in sys.stdin:
        module, name, arguments = json.loads(line)
        function = getattr(importlib.import_module(module), name)
        if (pid := os.fork()) == 0:
            try:
                answer = {"result": function(*arguments)}
            except BaseException:
                answer = {"error": traceback.format_exc()}
            print(json.dumps(answer), file=answers, flush=True)
            os._exit(0)
        if status := os.waitpid(pid, 0)[1]:
            print(json.dumps({"error": f"{name} ended with wait status {status}"}), file=answers, flush=True)


if __name__ == "__main__":
    with open(3, "w") as port:
        serve(port)
