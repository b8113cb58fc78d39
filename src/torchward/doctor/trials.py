"""Turn a failed trial of the job's environment into a finding. Its output is diagnosed like any log."""

import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from torchward.causes import Situation, Trait, has
from torchward.causes.compatibility import install_command
from torchward.diagnosis.reader import LogReader
from torchward.doctor.check import FAILED, MAY_FAIL, WILL_FAIL, Check
from torchward.doctor.facts.environment import PROBE_TIMEOUT_SECONDS, EnvironmentFacts, Trial
from torchward.doctor.facts.job import Job
from torchward.findings import Finding, Fix, root_cause
from torchward.host.packages import Environment

_QUOTED_CHARACTERS = 300
_TORCH_PACKAGES = ("torch", "torchvision", "torchaudio")


@dataclass(frozen=True)
class Setup:
    """What every check of the environment reads."""

    job: Job
    python: Environment
    facts: EnvironmentFacts

    @property
    def torch(self) -> dict[str, str]:
        """torch's `version`, `cuda` and `hip`. Only the version is known if it does not import."""
        return self.facts.trials["torch"].value or {"version": self.python.packages.get("torch", "")}

    @property
    def backend(self) -> str:
        """The kind of build that is installed, in the terms of `install_command`."""
        if self.torch.get("hip") or "cuda" not in self.torch:
            return "auto"
        return self.torch["cuda"] or "cpu"

    def install(self, torch: str | None, backend: str, packages: Iterable[str] | None = None) -> str:
        """Return the command that replaces `packages`, by default torch and those that are built for it."""
        installed = [name for name in _TORCH_PACKAGES if name == "torch" or name in self.python.packages]
        return install_command(torch, backend, packages or installed, self.job.program(self.python.python))

    def diagnose(self, output: str) -> Finding | None:
        reader = LogReader("doctor", self.job.platforms)
        reader.feed(f"{output}\n".encode(errors="replace"))
        return root_cause(reader.finish().masked().findings)

    def failed(self, name: str, action: str, trial: Trial, cause: str, fixes: Iterable[Fix] = ()) -> Check:
        """Return the check for a failed `trial` of `action`, such as "`import torch`".

        `cause` applies unless the output shows another, and `fixes` if the installation is at fault.
        """
        check = Check(name, last_words(trial), "python")
        if trial.timed_out:  # A slow file system can do this to a sound environment.
            return check.with_own_fixes("hang", MAY_FAIL, f"{action} did not finish.", ())
        crash = _signal_name(trial.exit_code)
        found = self.diagnose(f"{trial.error}\n{_AS_A_SHELL_SAYS.get(crash or '', '')}")
        summary = f"{action} {'crashes Python' if trial.exit_code is not None else 'fails'}."
        if found and found.cause != cause:
            own = fixes if crash == "SIGSEGV" or has(found.cause, Trait.SETUP) else ()
            # The catalogue's commands know neither this interpreter nor its version of torch.
            usual = [fix for fix in found.fixes if not (own and "uv pip install" in (fix.command or ""))]
            return check.with_own_fixes(found.cause, FAILED, summary, [*own, *usual], details=[found.summary])
        grade = FAILED if found else WILL_FAIL
        if fixes:
            return check.with_own_fixes(cause, grade, summary, fixes)
        return check.with_finding(cause, grade, summary, Situation(self.job.platforms, message=trial.error))


_AS_A_SHELL_SAYS = {
    "SIGSEGV": "Segmentation fault (core dumped)",
    "SIGILL": "Illegal instruction (core dumped)",
    "SIGABRT": "Aborted (core dumped)",
    "SIGBUS": "Bus error (core dumped)",
    "SIGKILL": "Killed",
}
_WINDOWS_CRASHES = {0xC0000005: "SIGSEGV", 0xC000001D: "SIGILL"}


def last_words(trial: Trial) -> str:
    """Return the line that says how a trial failed."""
    if trial.timed_out:
        return f"no answer in {PROBE_TIMEOUT_SECONDS} seconds"
    lines = [line for line in trial.error.splitlines() if line.strip()]
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    after = [line for line in lines[frames[-1] :] if not line.startswith(" ")] if frames else lines[:1]
    said = " ".join(after[:1])[:_QUOTED_CHARACTERS]
    if trial.exit_code is None:
        return said
    ending = f"died of {name}" if (name := _signal_name(trial.exit_code)) else f"exited with {trial.exit_code}"
    return f"{ending}: {said}" if said else ending


def _signal_name(exit_code: int | None) -> str | None:
    with suppress(ValueError):
        return _WINDOWS_CRASHES.get(exit_code or 0) or signal.Signals(-(exit_code or 0)).name
    return None
