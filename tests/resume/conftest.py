import json
import subprocess
import sys
import textwrap
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from torchward.record import events
from torchward.resume.protocol import ResumeSettings

SET_UP = """
import collections, copy, itertools, os, random, signal, sys, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

torch.manual_seed(0); random.seed(0); np.random.seed(0)
X, Y = torch.randn(24, 4), torch.randn(24, 1)
data = TensorDataset(X, Y)

def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()

model = make_model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""


@dataclass
class Launch:
    code: int
    output: str
    events: list
    ranks: int

    def __str__(self):
        return "\n".join([f"exit {self.code}", self.output[-1500:], *map(str, self.events)])

    def all(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def one(self, kind):
        assert len(self.all(kind)) == 1, str(self)
        return self.all(kind)[0]

    @property
    def result(self):
        assert self.code == 0, str(self)
        lines = sorted(line[line.index("RESULT") :] for line in self.output.splitlines() if "RESULT" in line)
        assert len(lines) == max(self.ranks, 1), str(self)
        return "\n".join(lines)


class Script:
    """A training script in a folder of its own. It calls `report(...)` with whatever must come out the same."""

    ranks = 0
    preload = ()  # Modules that are slow to import.

    def __init__(self, server, root, source, modules):
        self.server, self.root, self.modules = server, root, modules
        self.folder, self.state = root / "job", root / "state"
        self.source = SET_UP + textwrap.dedent(source)
        for folder in (self.folder, root / "unbroken"):
            folder.mkdir(parents=True)
            (folder / "train.py").write_text(self.source)
            for name, text in modules.items():
                (folder / f"{name}.py").write_text(textwrap.dedent(text))

    def run(self, *args, stop_at=None, signal="SIGTERM", to_group=False, env=None, patch=None, cwd=None, **settings):
        """`stop_at` counts the backward passes of this launch."""
        settings = {"folder": str(self.state), "attempt": uuid.uuid4().hex} | settings
        request = {
            "cwd": str(cwd or self.folder),
            "env": ({} if cwd else ResumeSettings(**settings).to_environment()) | (env or {}),
            "output": str(self.root / "output"),
            "events": str(self.root / "events"),
            "patch": patch or {},
            "ranks": self.ranks,
            "preload": self.preload,
        } | {"args": args, "stop_at": stop_at, "signal": signal, "to_group": to_group}
        print(json.dumps(request), file=self.server.stdin, flush=True)
        code = int(self.server.stdout.readline())
        sent = [events.decode(line) for line in (self.root / "events").read_bytes().splitlines()]
        return Launch(code, (self.root / "output").read_text(), sent, self.ranks)

    def unbroken(self, *args, **options):
        """Run it without `--resume`, in another folder."""
        return self.run(*args, cwd=self.root / "unbroken", **options)

    def assert_resumes_exactly(self, *stops, **options):
        launch = self.run(stop_at=stops[0], **options)
        for stop_at in (*stops[1:], None):
            assert "RESULT" not in launch.output, launch.output  # Lightning exits 0 on SIGTERM.
            assert launch.all(events.SnapshotSaved)[-1:], str(launch)
            assert not launch.all(events.UnsavedState) + launch.all(events.SnapshotsUnavailable)
            launch = self.run(stop_at=stop_at, **options)
            assert [each.verdict for each in launch.all(events.Resumed)] == ["exact"] * (self.ranks or 1), str(launch)
        assert launch.result == self.unbroken().result
        return launch


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, str(Path(__file__).with_name("fork_server.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


@pytest.fixture
def script(fork_server, tmp_path):
    return lambda source, **modules: Script(fork_server, tmp_path, source, modules)
