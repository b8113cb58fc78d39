"""What `run` knows of its job, for the fixes of every finding that `run` or the job's own processes write."""

from collections.abc import Sequence
from dataclasses import fields

from torchward.findings.job import Job, describe_job_with
from torchward.record import events
from torchward.supervisor.options import RunOptions

_MOST_SAVES = 200


class JobFacts:
    """Keeps `current_job` up to date. `masked` is all that followed `torchward run`, with secrets masked."""

    def __init__(self, options: RunOptions, masked: Sequence[str]) -> None:
        own, command = masked[: -len(options.command)], masked[-len(options.command) :]
        in_force = (field.name for field in fields(options)[2:] if getattr(options, field.name) != field.default)
        self.job = Job(
            tuple(command),
            tuple(own[:-1] if own and own[-1] == "--" else own),
            (*(f"--{name.replace('_', '-')}" for name in in_force), *(f"--without {name}" for name in options.without)),
            saves_on_request=options.resume is not None,
        )
        describe_job_with(lambda: self.job)

    def on_event(self, event: events.JobEvent) -> None:
        match event:
            case events.SaveFinished(path):
                earlier = (other for other in self.job.saves[-_MOST_SAVES:] if other != path)
                self.job = self.job._replace(saves=(*earlier, path))
            case events.SavesOnRequest(True):
                self.job = self.job._replace(saves_on_request=True)
