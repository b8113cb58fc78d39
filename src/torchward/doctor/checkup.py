"""Run every check, in the order in which they are shown."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchward.doctor.check import Check, skipped
from torchward.doctor.checks.checkpoint_folder import check_folder
from torchward.doctor.checks.compiling import check_caches, check_toolchain
from torchward.doctor.checks.count_limits import check_memory_maps, check_open_files, check_processes
from torchward.doctor.checks.gpus import check_gpus
from torchward.doctor.checks.lifetime import check_lifetime
from torchward.doctor.checks.memory import check_address_space, check_commit, check_memory
from torchward.doctor.checks.packages import check_openmp, check_packages
from torchward.doctor.checks.shared_memory import check_shared_memory
from torchward.doctor.checks.temp_dir import check_temp_dir
from torchward.doctor.checks.torch_build import check_accelerators, check_torch
from torchward.doctor.checks.versions import check_versions
from torchward.doctor.facts.environment import EnvironmentFacts
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.machine import MachineFacts
from torchward.doctor.trials import Setup
from torchward.findings import Finding

_CONFIDENCES = ("certain", "likely", "possible")


@dataclass(frozen=True)
class Checkup:
    sections: dict[str, list[Check]]

    @property
    def checks(self) -> list[Check]:
        return [check for checks in self.sections.values() for check in checks]

    @property
    def findings(self) -> list[Finding]:
        """The findings, with errors first and then by confidence."""
        findings = [check.finding for check in self.checks if check.finding]
        return sorted(findings, key=lambda f: (f.severity != "error", _CONFIDENCES.index(f.confidence)))


def run_checks(job: Job, machine: MachineFacts, environment: EnvironmentFacts | None = None) -> Checkup:
    sections = {
        "Storage": [*_checkpoint_folder(job, machine), check_temp_dir(job, machine)],
        "Data loading": [
            check_shared_memory(job, machine.shm, machine.file_size),
            check_open_files(job, machine.open_files),
            check_processes(job, machine.tasks, machine.cpus),
            check_memory_maps(job, machine.memory_maps),
        ],
        "Memory": [
            check_memory(job, machine),
            check_address_space(job, machine),
            check_commit(job, machine),
            check_gpus(machine),
        ],
        "Versions": _versions(job, machine),
    }
    if environment is not None:
        sections["Environment"] = list(_environment(Setup(job, machine.python.environment, environment)))
    return Checkup(
        {title: [_unless_unmeasured(each, machine) for each in checks] for title, checks in sections.items()}
    )


def _unless_unmeasured(check: Check, machine: MachineFacts) -> Check:
    return skipped(check.name, machine.unmeasured[check.name]) if check.name in machine.unmeasured else check


def _environment(setup: Setup) -> Iterator[Check]:
    if not setup.facts.trials:
        yield skipped("torch", f"not installed for {setup.python.python}; name the job's interpreter with --python")
        return
    yield (torch := check_torch(setup))
    if torch.finding is None:
        yield from check_accelerators(setup)
        yield from check_packages(setup)
        yield check_openmp(setup)
        yield from check_toolchain(setup)
    yield from check_caches(setup)


def _checkpoint_folder(job: Job, machine: MachineFacts) -> list[Check]:
    if (folder := machine.checkpoints) is None:
        return [skipped("write", "object storage is not contacted")]
    checks = check_folder(job, folder, machine.checkpoint, machine.file_size, machine.quotas)
    checks.append(check_lifetime(job, folder))
    if job.checkpoint_dir is None and job.checkpoint_size is None:  # The job may save somewhere else.
        return [check.as_warning() for check in checks]
    return checks


def _versions(job: Job, machine: MachineFacts) -> list[Check]:
    environment = machine.python.environment
    torch = environment.packages.get("torch")
    version = ".".join(map(str, environment.version))
    limits = machine.memory.commit_limit, machine.address_space.soft, machine.data.soft
    return [
        Check("python", f"{version} at {environment.python}, {f'with torch {torch}' if torch else 'without torch'}"),
        *check_versions(job, environment, allocations_count=any(limits)),
    ]
