"""Run every check, in the order in which they are shown."""

from dataclasses import dataclass

from torchward.doctor.check import Check, skipped
from torchward.doctor.checks.address_space import check_address_space
from torchward.doctor.checks.checkpoint_folder import check_folder
from torchward.doctor.checks.commit_limit import check_commit
from torchward.doctor.checks.gpus import check_gpus
from torchward.doctor.checks.lifetime import check_lifetime
from torchward.doctor.checks.memory import check_memory
from torchward.doctor.checks.memory_maps import check_memory_maps
from torchward.doctor.checks.open_files import check_open_files
from torchward.doctor.checks.processes import check_processes
from torchward.doctor.checks.shared_memory import check_shared_memory
from torchward.doctor.checks.temp_dir import check_temp_dir
from torchward.doctor.checks.versions import check_versions
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.machine import MachineFacts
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


def run_checks(job: Job, machine: MachineFacts) -> Checkup:
    return Checkup(
        {
            "Storage": _storage(job, machine),
            "Data loading": _loading(job, machine),
            "Memory": _memory(job, machine),
            "Versions": _versions(job, machine),
        }
    )


def _storage(job: Job, machine: MachineFacts) -> list[Check]:
    folder, checkpoint = machine.checkpoints, machine.checkpoint
    temp_dir = check_temp_dir(job, machine.temp_dir, machine.python, checkpoint)
    if folder is None:
        return [skipped("write", "object storage is not contacted"), temp_dir]
    checks = check_folder(job, folder, checkpoint, machine.file_size, machine.quotas)
    checks.append(check_lifetime(job, folder))
    if job.checkpoint_dir is None and job.checkpoint_size is None:  # The job may save somewhere else.
        checks = [check.as_warning() for check in checks]
    return [*checks, temp_dir]


def _loading(job: Job, machine: MachineFacts) -> list[Check]:
    return [
        check_shared_memory(job, machine.shm, machine.file_size),
        check_open_files(job, machine.open_files),
        check_processes(job, machine.tasks, machine.cpus),
        check_memory_maps(job, machine.memory_maps),
    ]


def _memory(job: Job, machine: MachineFacts) -> list[Check]:
    checkpoint, has_gpu = machine.checkpoint, machine.has_gpu
    return [
        check_memory(job, machine.memory, machine.cgroup, machine.checkpoints, checkpoint),
        check_address_space(job, machine.address_space, machine.data, machine.memory, checkpoint, has_gpu=has_gpu),
        check_commit(job, machine.memory, has_gpu=has_gpu),
        check_gpus(job, machine.gpus, machine.visible_gpus, has_gpu=has_gpu),
    ]


def _versions(job: Job, machine: MachineFacts) -> list[Check]:
    environment = machine.python.environment
    torch = environment.packages.get("torch")
    version = ".".join(map(str, environment.version))
    limits = machine.memory.commit_limit, machine.address_space.soft, machine.data.soft
    return [
        Check("python", f"{version} at {environment.python}, {f'with torch {torch}' if torch else 'without torch'}"),
        *check_versions(job, environment, allocations_count=any(limits)),
    ]
