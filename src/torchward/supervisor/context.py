"""What lasts across the attempts of one `run`."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from torchward.findings import Finding
from torchward.findings.shell import command_line, shell_path
from torchward.guard.launch import job_environment
from torchward.guard.settings import Settings
from torchward.host.oom_counters import OomCounters, read_oom_counters
from torchward.record import SCHEMA, channel, events
from torchward.supervisor.display import Display
from torchward.supervisor.job_facts import JobFacts
from torchward.supervisor.listener import Listener, Peer
from torchward.supervisor.notify import Notifier
from torchward.supervisor.options import RunOptions
from torchward.supervisor.process import signals
from torchward.supervisor.process.console import Console
from torchward.supervisor.process.process_tree import ProcessTree
from torchward.supervisor.progress import ProgressRecorder

if TYPE_CHECKING:
    from torchward.formats import Search
    from torchward.record.masking import Masker
    from torchward.record.writer import RecordWriter
    from torchward.supervisor.checkpoints.earlier_work import EarlierWork
    from torchward.supervisor.resume.resumable import ResumableRun
    from torchward.supervisor.watch.monitor import Monitor


class Signalled(BaseException):
    """A signal came during long work between attempts. Like Ctrl-C, it passes every `except Exception`."""

    def __init__(self, number: int) -> None:
        self.number = number


class RunContext:
    def __init__(self, options: RunOptions, display: Display) -> None:
        self.options = options
        self.display = display
        self.console = Console(display.style)
        self.listener = Listener()
        self.processes = ProcessTree()
        self.notifier = Notifier(self.console, self.processes)
        self.progress = ProgressRecorder(self)
        self.monitor: Monitor | None = None
        self.earlier_work: EarlierWork | None = None
        self.resume: ResumableRun | None = None
        self.warnings: dict[str, Finding] = {}
        self._oom_counters: OomCounters | None = None
        self.searches: dict[str, tuple[object, Search]] = {}
        self.facts = JobFacts(options, self.masker.command)
        self.environment = self._environment() | self.facts.job.to_environment()
        self.signals = signals.catch(self.listener.waker.fileno())
        with self.console.optional("adopting the job's orphans"):
            self.processes.adopt_orphans()

    @cached_property
    def record(self) -> "RecordWriter":
        """Opened at first use, which is usually once the job has started, so that the job need not wait for it."""
        from torchward.record.folders import lasting_root
        from torchward.record.writer import RecordWriter
        from torchward.supervisor.invocation import describe

        options = self.options
        with self.console.optional("the record"):
            root = None if options.record else lasting_root(options.command, options.resume, options.checkpoint_dir)
            invocation = None if options.drill_steps else describe(options, self.masker)
            return RecordWriter(options.record, options.command, options.arguments, invocation, root)
        return RecordWriter.nowhere(options.arguments)

    @cached_property
    def masker(self) -> "Masker":
        from torchward.record.masking import Masker

        return Masker(self.options.arguments, os.environ)

    def command_with(self, *options: str) -> str:
        """Return this `run`'s own command line with more options, ready to paste. Secrets are masked."""
        return command_line(["torchward", "run", *options, *self.masker.command])

    def note_attempt(self, number: int, pid: int) -> None:
        """Record that an attempt has started."""
        self.record.note("attempt-started", attempt=number, pid=pid)
        self.progress.start_attempt(number)

    def before_start(self) -> None:
        """Note the kernel's kill counters. Where a kill would take `run` too, record them now: it may come at once."""
        with self.console.optional("sampling"):
            self._oom_counters = read_oom_counters()
            if self._oom_counters.takes_all:
                self.warn(self._started_monitor().sample())

    def watch(self, pid: int) -> None:
        """Start to sample an attempt."""
        with self.console.optional("sampling"):
            self._started_monitor().watch(pid, self._oom_counters)

    def _started_monitor(self) -> "Monitor":
        """These are usually imported only once the job has started, while it is busy importing torch."""
        if self.monitor is None:
            from torchward.supervisor.previous_run import previous_run_findings
            from torchward.supervisor.watch.monitor import Monitor

            self.monitor = Monitor(self.record, self.options.checkpoint_dir)
            with self.console.optional("reading the previous run's record"):
                self.warn(previous_run_findings(self.record))
        return self.monitor

    def on_event(self, peer: Peer, event: events.JobEvent) -> None:
        self.facts.on_event(event)
        self.progress.on_event(peer, event)
        if self.earlier_work is not None:
            self.earlier_work.on_event(event)
        if self.resume is not None:
            self.resume.on_event(peer, event)
        match event:
            case events.Notice(text):
                self.console.say_once(text)
            case events.Trouble(finding):
                self.warn([finding])
            case events.Printed(text):
                self.record.log(text.encode(errors="replace"), "printed")
            case events.SaveFinished(path, size, seconds) if self.monitor is not None:
                self.monitor.saved(path, size, seconds)
                self.record.move_to_volume(os.path.dirname(path))

    def warn(self, findings: Iterable[Finding], *, notify: bool = True) -> None:
        """Show what a job that goes on should know of."""
        for finding in findings:
            self.warnings[finding.cause] = finding
            self.console.show(finding)
            self.record.note("finding", finding=finding.to_dict())
            if notify:
                self.notify([finding])

    def notify(self, findings: Sequence[Finding], **keys: object) -> None:
        if target := self.options.notify:
            with self.console.optional("--notify"):
                document = {
                    "schema": SCHEMA,
                    "findings": [finding.to_dict() for finding in findings],
                    "command": command_line(self.facts.job.command),
                    "report": self.record.folder and f"torchward report {shell_path(self.record.folder)}",
                    **self.progress.position,
                    **keys,
                }
                self.notifier.notify(target, self.record.masked(document))

    def pause(self, seconds: float) -> int | None:
        """Wait while no job runs, until anything happens. Returns a signal, if one came."""
        if not self.signals:
            for _ in self.listener.poll(seconds):
                pass
        return self.signals.popleft() if self.signals else None

    def search(self, folder: str) -> "Search":
        """Verify down to the newest good checkpoint. That can take minutes, so it shows progress and heeds signals.

        The answer is kept in `searches`, and given again while the folder lists the same checkpoints.
        """
        from torchward.formats import newest_first, search

        listing = newest_first(folder)
        if folder in self.searches and self.searches[folder][0] == listing:
            return self.searches[folder][1]
        with self.display.progress(f"verifying {folder}") as show:

            def update(done: int, total: int | None) -> None:
                if self.signals and (number := self.pause(0)):
                    raise Signalled(number)
                show(done, total)

            found = search(folder, progress=update)
        self.searches[folder] = listing, found
        return found

    def _environment(self) -> dict[str, str]:
        options = self.options
        settings = Settings(options.checkpoint_dir, options.spill_dir, options.wait_for_space, options.without)
        environment = dict(os.environ)
        with self.console.optional("the guard"):
            environment = job_environment(settings, environment)
        with self.console.optional("hearing from the guard"):
            environment[channel.ADDRESS_VARIABLE] = self.listener.listen()
        return environment
