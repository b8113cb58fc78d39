"""Imports torch once, and then runs each requested script in a forked child, as `run --resume` would have it run.

A request is a line of JSON on standard input, and the answer is the child's exit code.
"""

import atexit
import builtins
import hashlib
import json
import os
import runpy
import signal
import sys
import traceback

import numpy
import torch
import torch._dynamo
import tqdm  # noqa: F401

import torchward.resume.session  # noqa: F401
from torchward.guard import activation, imports, open_hook
from torchward.record import channel
from torchward.resume import refusal, startup
from torchward.resume.loops import sources


def describe(value):
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        return describe(value.state_dict())
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()[:12]
    if isinstance(value, dict):
        return {key: describe(each) for key, each in value.items()}
    return [describe(each) for each in value] if isinstance(value, list | tuple) else value


def signal_at(step, name, to_group):
    backward, calls = torch.autograd.backward, [0]

    def counting(*args, **kwargs):
        calls[0] += 1
        if calls[0] == step:
            (os.killpg if to_group else os.kill)(os.getpid(), getattr(signal, name))
        backward(*args, **kwargs)

    torch.autograd.backward = counting


def run(request):
    os.setsid()
    os.chdir(request["cwd"])
    sources._START_FOLDER = request["cwd"]
    os.environ.update(request["env"])
    output = os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    events = os.open(request["events"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    channel.send = lambda event: bool(os.write(events, event.encode()))
    builtins.report = lambda *values: print("RESULT", describe(values))
    refusal._SECONDS_FOR_RUN = 0
    for name, value in request["patch"].items():
        module, _, attribute = name.rpartition(".")
        setattr(sys.modules[f"torchward.resume.{module}"], attribute, value)
    if request["stop_at"]:
        signal_at(request["stop_at"], request["signal"], request["to_group"])
    sys.argv = ["train.py", *request["args"]]
    sys.path[0] = request["cwd"]
    atexit._clear()
    code = 0
    try:
        activation.activate()
        startup.start(imports, open_hook)
        runpy.run_path(os.path.abspath("train.py"), run_name="__main__")
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(*sys.exc_info())
        traceback.clear_frames(error.__traceback__)
        code = 130 if isinstance(error, KeyboardInterrupt) else 1
    atexit._run_exitfuncs()
    refusal.flush_output()
    os._exit(code)


torch.set_num_threads(1)
torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
for line in sys.stdin:
    if (pid := os.fork()) == 0:
        run(json.loads(line))
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
