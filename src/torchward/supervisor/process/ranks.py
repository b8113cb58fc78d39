"""Tells the job's own ranks and workers from the other programs that it started, such as an upload.

A process that shows no clear sign is taken for another program. Importing torch is no sign, and neither is a rank
variable, which a rank passes on to everything that it starts.
"""

import glob
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from torchward.host.procfs import read_text
from torchward.supervisor.process import process_tree

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_TORCHRUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_PROCESS_GROUP_THREADS = ("pt_gloo", "pt_nccl", "pt_tcpstore", "gloo_tcp_loop")
_WORKER_COMMAND = re.compile(
    r"--multiprocessing-fork|from multiprocessing\.forkserver import|\bpopen_loky_|_inductor[/\\]compile_worker"
)
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags field of /proc/PID/stat.

_RankSettings = tuple[str | None, ...]


class RankFinder:
    """Remembers how the job's torch processes were launched, since the launcher may be dead when the job has failed."""

    def __init__(self) -> None:
        self._observed: set[int] = set()
        self._first_with: dict[_RankSettings, int] = {_rank_settings(dict(os.environ)): os.getpid()}
        self._settings_of_script: dict[str, set[_RankSettings]] = {}
        self._main_script: str | None = None  # That of the first process to import torch.
        self._sessions: set[int] = set()
        # `nohup` marks a program that is meant to outlive the job, unless the whole job runs under `nohup`.
        self._job_ignores_sighup = _ignores_sighup(os.getpid())

    def observe(self, pids: Iterable[int]) -> None:
        """Look at the torch processes that were not in the previous call."""
        previous, self._observed = self._observed, set(pids)
        for pid in sorted(self._observed - previous):
            with suppress(psutil.Error, OSError):
                self._observe(process := psutil.Process(pid))
                if self._main_script is None:
                    self._main_script = _script(process)
                    self._job_ignores_sighup |= _ignores_sighup(pid)

    def ranks_and_workers(self, processes: Sequence[psutil.Process]) -> list[psutil.Process]:
        """Select from `processes`, which are ordered oldest first."""
        for process in processes:
            with suppress(psutil.Error, OSError):
                self._observe(process)
        found, detached, others = [], set(), set()
        for process in processes:
            with suppress(psutil.Error, OSError):
                parent = process.ppid()
                if parent in detached or (not self._job_ignores_sighup and _ignores_sighup(process.pid)):
                    detached.add(process.pid)
                elif self._is_rank(process) or (parent not in others and self._is_worker(process)):
                    found.append(process)
                else:
                    others.add(process.pid)
        return found

    def _observe(self, process: psutil.Process) -> None:
        settings = _rank_settings(process.environ())
        if self._first_with.setdefault(settings, process.pid) == process.pid:
            self._sessions.add(_session(process.pid))
        self._settings_of_script.setdefault(_script(process), set()).add(settings)

    def _is_rank(self, process: psutil.Process) -> bool:
        threads = glob.glob(f"/proc/{process.pid}/task/*/comm")
        if any(read_text(thread).startswith(_PROCESS_GROUP_THREADS) for thread in threads):
            return True
        environment = process.environ()
        if self._first_with.get(_rank_settings(environment)) != process.pid:
            return False  # It has inherited its rank variables, if it has any.
        if _TORCHRUN_VARIABLES[0] in environment and _session(process.pid) == process.pid:
            return True
        script = _script(process)
        has_sibling = len(self._settings_of_script.get(script, ())) > 1
        return has_sibling and self._main_script in (None, script) and _is_python(process)

    def _is_worker(self, process: psutil.Process) -> bool:
        if _WORKER_COMMAND.search(" ".join(process.cmdline())):
            return True
        fields = read_text(f"/proc/{process.pid}/stat").rpartition(")")[2].split()
        is_fork = bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)
        is_daemon = _session(process.pid) not in {_session(0), *self._sessions}
        return is_fork and not is_daemon and _is_python(process)


def _rank_settings(environment: dict[str, str]) -> _RankSettings:
    return tuple(map(environment.get, _RANK_VARIABLES + _TORCHRUN_VARIABLES))


def _script(process: psutil.Process) -> str:
    """Return the first argument that is not an option: a Python process's script, module or code."""
    arguments = [word for word in process.cmdline()[1:] if not word.startswith("-")]
    return os.path.basename(arguments[0]) if arguments else str(process.name())


def _is_python(process: psutil.Process) -> bool:
    return "python" in os.path.basename(process.exe()).lower()


def _session(pid: int) -> int:
    if sys.platform == "win32":
        return 0
    return os.getsid(pid)


def _ignores_sighup(pid: int) -> bool:
    return sys.platform != "win32" and process_tree.ignores(pid, signal.SIGHUP)
