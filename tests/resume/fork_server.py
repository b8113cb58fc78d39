"""Imports torch once, and then runs each requested script in a forked child, as `run --resume` would have it run.

A request is a line of JSON on standard input, and the answer is the child's exit code. Several ranks are started and
ended as `torchrun` does it, and only the last one gets the requested signal.
"""

import atexit
import builtins
import functools
import gc
import hashlib
import importlib.machinery
import json
import os
import runpy
import signal
import socket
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
from torchward.resume.loops import hooks, rewrite, sources

preloaded = []


def describe(value):
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        return describe(value.state_dict())
    if hasattr(value, "to_local"):
        return describe(value.to_local())
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()[:12]
    if isinstance(value, dict):
        return {key: describe(each) for key, each in value.items()}
    return [describe(each) for each in value] if isinstance(value, list | tuple) else value


def signal_at(step, name, to_group):
    backward, calls = torch.autograd.backward, [0]

    @functools.wraps(backward)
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
    output = os.open(request["output"], os.O_WRONLY | os.O_APPEND)
    events = os.open(request["events"], os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    channel.send = lambda event: bool(os.write(events, event.encode()))
    builtins.report = lambda *values: print(f"RESULT {describe(values)}\n", end="", flush=True)
    refusal._SECONDS_FOR_RUN = 0
    for name, value in request["patch"].items():
        module, _, attribute = name.rpartition(".")
        setattr(sys.modules[f"torchward.resume.{module}"], attribute, value)
    if request["stop_at"] and os.environ.get("RANK") in (None, str(request["ranks"] - 1)):
        signal_at(request["stop_at"], request["signal"], request["to_group"])
    sys.argv = ["train.py", *request["args"]]
    sys.path[0] = request["cwd"]
    atexit._clear()
    code = 0
    try:
        activation.activate()
        startup.start(imports, open_hook)
        for frame in preloaded:
            for loop in (file := sources.files[frame.f_code.co_filename]).rewritten.loops:
                hooks.LoopSite(file, loop, frame.f_globals)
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


def rank_environments(count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)] if count else [{}]


def preload(name):
    """A framework's loops are rewritten as it is imported. Each child then gives them their hooks."""
    loader = importlib.machinery.SourceFileLoader
    get_code = loader.get_code
    vars(builtins).update({rewrite.START_HOOK: lambda: preloaded.append(sys._getframe(1)), rewrite.END_HOOK: bool})
    loader.get_code = lambda self, name: sources._compile(self.path) or get_code(self, name)
    importlib.import_module(name)
    loader.get_code = get_code


def launch(request):
    for name in ("output", "events"):
        open(request[name], "w").close()
    for name in request["preload"]:
        preload(name)
    running, failure = set(), 0
    for environment in rank_environments(request["ranks"]):
        if (pid := os.fork()) == 0:
            os.environ.update({name: str(value) for name, value in environment.items()})
            run(request)
        running.add(pid)
    while running:
        pid, status = os.wait()
        running.remove(pid)
        if status and not failure:
            failure = os.waitstatus_to_exitcode(status)
            for other in running:
                os.kill(other, signal.SIGKILL if failure == -signal.SIGKILL else signal.SIGTERM)
    return failure


torch.set_num_threads(1)
torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
gc.freeze()  # A child's collector would otherwise copy all the pages of torch's objects.
for line in sys.stdin:
    print(launch(json.loads(line)), flush=True)
