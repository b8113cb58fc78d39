"""Every check, in the order that they are shown."""

from dataclasses import dataclass

from torchward.doctor import loading, memory, storage
from torchward.doctor.check import Check, skipped
from torchward.doctor.job import Job
from torchward.doctor.lifetime import check_lifetime
from torchward.doctor.machine import Machine
from torchward.doctor.temp_dir import check_temp_dir
from torchward.doctor.versions import check_versions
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
        """Errors first, and the surest first among them."""
        findings = [check.finding for check in self.checks if check.finding]
        return sorted(findings, key=lambda f: (f.severity != "error", _CONFIDENCES.index(f.confidence)))


def examine(job: Job, machine: Machine) -> Checkup:
    return Checkup(
        {
            "Storage": _storage(job, machine),
            "Data loading": _loading(job, machine),
            "Memory": _memory(job, machine),
            "Versions": _versions(job, machine),
        }
    )


def _storage(job: Job, machine: Machine) -> list[Check]:
    folder, footprint = machine.checkpoints, machine.footprint
    temp_dir = check_temp_dir(job, machine.temp_dir, machine.python, footprint)
    if folder is None:
        return [skipped("write", "object storage is not contacted"), temp_dir]
    checks = storage.check_folder(job, folder, footprint, machine.file_size, machine.quotas)
    checks.append(check_lifetime(job, folder))
    if job.checkpoint_dir is None and job.checkpoint_size is None:  # The job may well save somewhere else.
        checks = [check.as_warning() for check in checks]
    return [*checks, temp_dir]


def _loading(job: Job, machine: Machine) -> list[Check]:
    return [
        loading.check_shared_memory(job, machine.shm, machine.file_size),
        loading.check_open_files(job, machine.open_files),
        loading.check_processes(job, machine.tasks, machine.cpus),
        loading.check_memory_maps(job, machine.memory_maps),
    ]


def _memory(job: Job, machine: Machine) -> list[Check]:
    footprint, has_gpu = machine.footprint, machine.has_gpu
    return [
        memory.check_memory(job, machine.memory, machine.cgroup, machine.checkpoints, footprint),
        memory.check_address_space(
            job, machine.address_space, machine.data, machine.memory, footprint, has_gpu=has_gpu
        ),
        memory.check_commit(job, machine.memory, has_gpu=has_gpu),
        memory.check_gpus(job, machine.gpus, machine.visible_gpus, has_gpu=has_gpu),
    ]


def _versions(job: Job, machine: Machine) -> list[Check]:
    environment = machine.python.environment
    torch = environment.packages.get("torch")
    version = ".".join(map(str, environment.version))
    limits = machine.memory.commit_limit, machine.address_space.soft, machine.data.soft
    return [
        Check("python", f"{version} at {environment.python}, {f'with torch {torch}' if torch else 'without torch'}"),
        *check_versions(job, environment, allocations_count=any(limits)),
    ]
