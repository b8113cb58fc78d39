"""The points in a run at which a scheduler has a say."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchward.findings import Finding
from torchward.supervisor.context import RunContext
from torchward.supervisor.process import process_tree
from torchward.supervisor.process.attempt import Attempt
from torchward.supervisor.stopping import Stop

if TYPE_CHECKING:
    from torchward.supervisor.outcome import AttemptOutcome


class Scheduler:
    """No scheduler at all, and the base of each one. `run` calls the methods in this order.

    Attributes:
        kills_in_the_end: Whether it ends a job that outlives its SIGTERM, so that no launcher has to.
        requeues: Whether this stop is followed by another start of the job.
        last_word: What to tell the user of that.
    """

    kills_in_the_end = False

    def __init__(self, context: RunContext) -> None:
        self._context, self._options, self._console = context, context.options, context.console
        self.requeues = False
        self.last_word: str | None = None

    def start(self) -> None:
        """Warn of what will not work as the job has been launched."""
        for option in ("--requeue", "--stop-before"):
            if any(word.partition("=")[0] == option for word in self._context.facts.job.arguments):
                self._console.say(f"warning: {option} does nothing here, since this is not a Slurm job")

    def poll(self, attempt: Attempt) -> None:
        """Look after a running attempt, several times a second.

        The guard has lifted torchrun's time limit on stopping. With no scheduler to set another, and no save at stake,
        the ranks are killed when torchrun would have killed them.
        """
        facts = attempt.seen.stopping
        late = {pid for pid, at in facts.overdue.items() if at <= time.monotonic()}
        if late and not (self.kills_in_the_end or self._options.grace or facts.ready or attempt.seen.saves):
            facts.overdue.clear()
            self._console.say("killing the ranks, as torchrun would by now: they have not stopped, and none is saving")
            process_tree.kill_groups(each for each in self._context.processes.members() if each.pid in late)

    def explain(self, attempt: Attempt, stop: Stop | None) -> Stop | None:
        """Return `stop` with the reason for it, if the scheduler knows one."""
        return stop

    def decide(self, attempt: Attempt, outcome: "AttemptOutcome") -> None:
        """Set `requeues` and `last_word`, after the last attempt."""

    def report(self, findings: Sequence[Finding], error: str | None) -> None:
        """Tell the scheduler how the run ended. `error` is a bug's exception, or why the job was not started."""

    def leave(self) -> None:
        """Act when all is written and said, since this may end `run`."""
