"""Following the active loops: which of them train, where they stand, and how to get back there.

A *training loop* is one that was active during a step. A *position* has one level for each active training loop: which
entry of that loop this is, and how many iterations it has done. Snapshots are taken *between two iterations*.

To catch up, the script runs its set-up again. A training loop that had finished runs a single iteration, so that the
variables which it defines exist. A loop of the position skips to its iteration.
"""

import itertools
import os
import time
import traceback
from _thread import get_ident
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from torchward.findings.debug import debug
from torchward.record import messages
from torchward.resume import frames, frameworks
from torchward.resume.loops import hooks, sources
from torchward.resume.loops.hooks import LoopSite
from torchward.resume.state import generators, loaders
from torchward.resume.state.kinds import libraries
from torchward.resume.state.scan import Roots

if TYPE_CHECKING:
    from torchward.resume.session import ResumeSession

# A loop that does this much work without a step, and this quickly, is left to run at full speed.
_WORK_PER_CHECK = 20_000
_WORK_PER_ENTRY = 50
_HOT_SECONDS_PER_ITERATION = 10e-6
_SECONDS_FOR_UNLIKELY_BASELINES = 0.5
_MAX_WASTED_BASELINES = 2
_PLAIN_ITERABLES = (range, list, tuple, itertools.repeat)

_CallPath = tuple[tuple[CodeType, int], ...]


class LoopIteration:
    """What has happened directly inside one iteration of a loop, or outside all loops.

    Attributes:
        first: The site and the entry of the first training loop.
        finished: The numbers in the frame of each training loop that has ended, by its site and entry.
        hides_results: Whether the result of a finished loop may be held where no snapshot sees it, as it is in
            `[train(fold) for fold in folds]`. Such a loop cannot be skipped.
    """

    def __init__(self) -> None:
        self.entries: dict[str, int] = {}
        self.finished: dict[tuple[str, int], tuple[Any, dict[str, Any]]] = {}
        self.first: tuple[str, int] | None = None
        self.hides_results = False
        self._paths: list[_CallPath] = []

    def add_training_loop(self, entry: tuple[str, int], path: _CallPath) -> None:
        self.first = self.first or entry
        if self._paths and not self.hides_results:
            is_separate = all(_are_separate_statements(path, earlier) for earlier in self._paths)
            self.hides_results = not is_separate or any(_reads_before_call(*each) for each in path)
        if not self.hides_results:
            self._paths.append(path)


class ActiveLoop:
    """One entry of a loop. The state's walk sees only `iterator`."""

    def __init__(self, site: LoopSite, frame: FrameType, outer: "ActiveLoop | None", inside: LoopIteration) -> None:
        self.site, self.frame, self.outer, self.inside = site, frame, outer, inside
        inside.entries[site.key] = inside.entries.get(site.key, 0) + 1
        self.entry = (site.key, inside.entries[site.key])
        self.iterator: Iterator[Any] = iter(())
        self.started = 0  # The number of iterations so far, with the current one.
        self.iteration: LoopIteration | None = None  # Made when a loop is entered inside it.
        self.trains = False
        self.has_inner_training_loop = False
        self.has_loops_in_turn: bool | None = None  # Of training loops in one iteration. None at first.
        self.is_counted = True
        self.owns_baseline = False
        self.numbers_at_top: dict[str, Any] = {}
        self.range: tuple[int, int, int] | None = None
        self.generators: dict[str, Any] | None = None  # Their states at the entry.
        self.level: dict[str, Any] | None = None  # The saved level, while this loop is catching up.
        self.is_cut_short = False
        self.numbers_at_exit: dict[str, Any] = {}


class LoopDriver:
    """Drives a `ResumeSession` from the script's own loops."""

    def __init__(self, session: "ResumeSession") -> None:
        self._session = session
        self._top: ActiveLoop | None = None
        self._outside = LoopIteration()
        self._training_sites: set[str] = set(session.saved.loops if session.saved else ())
        self._seconds_on_baselines = 0.0
        hooks.enter, hooks.thread = self._enter, get_ident()

    def close(self) -> None:
        hooks.enter = None

    def on_step(self) -> str | None:
        """Mark the active loops as training loops. Return where the innermost is, or None if there is none."""
        loop = top = self._top
        if top is not None and not top.trains and top.outer is None and _is_fetching_item():
            messages.notice(
                f"To resume in the loop at {top.site.where}, the job has to repeat all of its backward passes, "
                "because they are inside the generator that it reads. Move them into the loop's body."
            )
        while loop is not None and not loop.trains:
            self._mark_as_training(loop)
            loop = loop.outer
        return top.site.where if top else None

    def roots(self) -> Roots:
        loops = self._active()
        return _roots(loops[-1].frame, loops)

    def training_sites(self) -> list[str]:
        return sorted(self._training_sites)

    def position(self) -> list[dict[str, Any]]:
        levels = []
        for loop in self._active():
            now = frames.numbers(loop.frame)
            is_outer = loop is not self._top
            at_top = loop.numbers_at_top if is_outer else {}
            finished = {} if loop.inside.hides_results else loop.inside.finished
            levels.append(
                {
                    "entry": loop.entry,
                    "first": loop.inside.first,
                    "done": loop.started - is_outer,
                    "range": loop.range,
                    "clocks": frameworks.capture_clocks(loop.frame),
                    "generators": loop.generators,
                    "numbers": {name: value for name, value in at_top.items() if now.get(name, ...) != value},
                    "finished": {entry: self._changed_numbers(*each) for entry, each in finished.items()},
                }
            )
        return levels

    def describe_position(self) -> str:
        if self._top is not None and (described := frameworks.describe_position(self._top.frame)):
            return described
        parts = []
        for loop in self._active():
            if (name := loop.site.source.variable) is not None:
                value = frames.numbers(loop.frame).get(name)
                is_counter = loop.range is not None and type(value) is int and name.strip("_")
                kind = "batch" if loop is self._top else "iteration"
                parts.append(f"{name} {value:,}" if is_counter else f"{kind} {loop.started:,}")
        return ", ".join(parts)

    def _changed_numbers(self, root: tuple[Any, ...], numbers: dict[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in numbers.items() if not self._session.is_as_at_baseline(root, name, each)}

    def _active(self) -> list[ActiveLoop]:
        loops, loop = [], self._top
        while loop is not None:
            loops.append(loop)
            loop = loop.outer
        return loops[::-1]

    def _enter(self, site: LoopSite, items: Iterable[Any], frame: FrameType) -> Iterable[Any]:
        session, outer = self._session, self._top
        if session.is_catching_up and site.key not in self._training_sites:
            return items
        if outer is not None and outer.iteration is None:
            outer.iteration = LoopIteration()
        loop = ActiveLoop(site, frame, outer, (outer and outer.iteration) or self._outside)
        if session.is_catching_up:
            items = self._plan_catch_up(loop, items)
        elif session.baseline is None and self._deserves_baseline(site):
            start = time.monotonic()
            loop.owns_baseline = session.take_baseline(_roots(frame, []))
            self._seconds_on_baselines += time.monotonic() - start
        if (counter := _range_of(items)) is not None:
            loop.range = (counter.start, counter.stop, counter.step)
        elif not isinstance(items, _PLAIN_ITERABLES) and site.work < _WORK_PER_ENTRY * 4:
            loop.generators = generators.capture_cpu()
        loop.iterator = iter(items)
        return itertools.chain.from_iterable(self._iterate(loop))

    def _deserves_baseline(self, site: LoopSite) -> bool:
        """A baseline must precede the first training loop, but only a step shows which loop that is."""
        is_affordable = site.source.probably_trains or self._seconds_on_baselines < _SECONDS_FOR_UNLIKELY_BASELINES
        return is_affordable and site.wasted_baselines < _MAX_WASTED_BASELINES

    def _iterate(self, loop: ActiveLoop) -> Iterator[Iterable[Any]]:
        """Yield each item in a list of its own. For a hot loop, yield the rest of the items at once."""
        session, site = self._session, loop.site
        self._top = loop
        began, steps = time.monotonic(), session.steps
        try:
            if loop.level is not None:
                self._skip_iterations(loop, loop.level)
                steps = session.steps
            elif loop.is_cut_short:
                self._mark_as_training(loop)
            while not (loop.is_cut_short and loop.started):
                if loop.trains:
                    if session.steps != steps and not session.is_catching_up:
                        steps = session.steps
                        session.between_steps(can_snapshot=self._is_position_known)
                elif loop.started == _WORK_PER_CHECK and self._is_hot(site, loop.started, time.monotonic() - began):
                    loop.is_counted = False
                    yield loop.iterator
                    return
                if loop.has_inner_training_loop or (not loop.started and not site.work):
                    loop.numbers_at_top = frames.numbers(loop.frame)
                if loop.has_inner_training_loop and loop.has_loops_in_turn is None and loop.iteration is not None:
                    loop.has_loops_in_turn = False
                loop.iteration = None
                loop.started += 1
                try:
                    yield [next(loop.iterator)]
                except StopIteration:
                    return
                if loop.level is not None:
                    break  # The iteration has ended without reaching the next level.
        except BaseException as error:
            _hide_own_frames(error)
            raise
        finally:
            self._leave(loop, time.monotonic() - began)

    def _is_hot(self, site: LoopSite, iterations: int, seconds: float) -> bool:
        if site.key in self._training_sites:
            return False
        is_hot = site.seconds + seconds < (site.work + iterations) * _HOT_SECONDS_PER_ITERATION
        if is_hot:
            debug("the loop at %s is hot and takes no steps, so it is no longer followed", site.where)
            site.switch_off()
        return is_hot

    def _leave(self, loop: ActiveLoop, seconds: float) -> None:
        """After a `break` or an exception this runs as a finalizer, so it cannot raise."""
        site, self._top = loop.site, loop.outer
        if hooks.enter is None:
            return
        if loop.level is not None:
            self._session.missed_position(f"the loop at {site.where} ended before the snapshot's position")
        elif loop.trains:
            if loop.numbers_at_exit:
                frames.write(loop.frame, loop.numbers_at_exit)
            if not loop.inside.hides_results:
                # The numbers serve only a later loop of the same iteration, and reading them takes time at each step.
                is_needed = loop.outer is None or loop.outer.has_loops_in_turn is not False
                loop.inside.finished[loop.entry] = (site.root, frames.numbers(loop.frame) if is_needed else {})
            if loop.outer is None and not self._session.is_catching_up:
                self._session.loop_ended()
        elif not site.trains:
            if loop.owns_baseline:
                self._session.baseline = None
                site.wasted_baselines += 1
            if seconds > (loop.started + _WORK_PER_ENTRY) * _HOT_SECONDS_PER_ITERATION:
                site.work, site.seconds = 0, 0.0
            else:
                site.work, site.seconds = site.work + loop.started + _WORK_PER_ENTRY, site.seconds + seconds
                if site.work >= _WORK_PER_CHECK:
                    self._is_hot(site, 0, 0.0)

    def _mark_as_training(self, loop: ActiveLoop) -> None:
        loop.trains = loop.site.trains = True
        loop.site.work = 0
        if loop.site.root is None:
            variables = loop.frame if frames.is_function(loop.frame) else loop.frame.f_globals
            loop.site.root = next((key for key, each in _roots(loop.frame, []).items() if each is variables), ())
        self._training_sites.add(loop.site.key)
        path = [(loop.frame.f_code, loop.site.source.line)]
        frame: FrameType | None = loop.frame
        while frame is not None and not (loop.outer and frame is loop.outer.frame) and (frame := frame.f_back):
            file = sources.files.get(frame.f_code.co_filename)
            line = frame.f_lineno or 0
            path.append((frame.f_code, file.rewritten.statement_lines.get(line, line) if file else line))
        loop.inside.add_training_loop(loop.entry, tuple(path[::-1]))
        if loop.outer is not None:
            loop.outer.has_inner_training_loop = True
            if loop.inside.finished:
                loop.outer.has_loops_in_turn = True
        elif loop.inside.hides_results:
            messages.notice(
                f"To resume in the loop at {loop.site.where}, the job has to repeat the training that came before it, "
                "because a comprehension, a generator or a library holds those results. Call it from a plain for loop."
            )
        if not loop.is_counted:
            self._session.give_up(f"the loop at {loop.site.where} ran too long and too fast before its first step")

    def _is_position_known(self) -> bool:
        if self._top is not None and frameworks.is_ending(self._top.frame):
            return False
        return not any(loop.outer and loop.inside.hides_results for loop in self._active())

    def _plan_catch_up(self, loop: ActiveLoop, items: Iterable[Any]) -> Iterable[Any]:
        """Decide whether this entry is a level of the position, a finished loop, or one that runs as usual."""
        outer = loop.outer
        if outer is not None and outer.level is None:
            loop.is_cut_short = outer.is_cut_short
            return items
        levels = self._session.saved_position()
        level = levels[len(self._active())]
        if outer is None and loop.entry == level["first"]:
            self._session.take_baseline(_roots(loop.frame, []))
        if loop.entry in level["finished"]:
            self._session.start_skipping()
            loop.is_cut_short, loop.numbers_at_exit = True, level["finished"][loop.entry]
        elif loop.entry == level["entry"]:
            self._session.start_skipping()
            loop.level = level | {"is_last": level is levels[-1]}
            if level["generators"] is not None:
                generators.restore(level["generators"])
            items = self._with_saved_range(items, level["range"])
        return items

    def _with_saved_range(self, items: Any, saved: tuple[int, int, int] | None) -> Any:
        """A script that has loaded its own checkpoint may count from another start than the first run did."""
        if saved is None or (live := _range_of(items)) is None:
            return items
        counter = range(saved[0], live.stop if self._session.settings.accept_changes else saved[1], saved[2])
        if items is live:
            return counter
        items.iterable, items.total = counter, len(counter)
        return items

    def _skip_iterations(self, loop: ActiveLoop, level: dict[str, Any]) -> None:
        self._mark_as_training(loop)
        with self._session.containing_errors(f"skipping the iterations of the loop at {loop.site.where}"):
            if not loop.site.is_while:
                loaders.skip(loop.iterator, level["done"])
            loop.started, loop.generators = level["done"], level["generators"]
            if level["is_last"]:
                for each in self._active():
                    each.level = None
                self._session.restore(self.roots, is_final=True)
                frameworks.restore_clocks(loop.frame, level.get("clocks", []))
            else:
                self._session.restore(self.roots, is_final=False)
                frames.write(loop.frame, level["numbers"])
                loop.has_inner_training_loop = True


def _roots(frame: FrameType, loops: list[ActiveLoop]) -> Roots:
    roots: Roots = {("environment",): os.environ, ("libraries",): libraries.GLOBALS}
    for depth, each in enumerate(each for each in sources.users_frames(frame) if frames.is_function(each)):
        roots["frame", depth, each.f_code.co_name] = each
    roots |= {("module", *names): namespace for names, namespace in sources.namespaces.items()}
    return roots | {("loop", depth): loop for depth, loop in enumerate(loops) if not loop.site.is_while}


def _is_fetching_item() -> bool:
    return any(frame.f_code is LoopDriver._iterate.__code__ for frame, _ in traceback.walk_stack(None))


def _hide_own_frames(error: BaseException) -> None:
    """Have the traceback of Ctrl-C, of a signal handler or of a data set's bug read as it does without `--resume`."""
    entry = error.__traceback__
    while entry is not None and str(entry.tb_frame.f_globals.get("__name__")).startswith("torchward."):
        entry = entry.tb_next
    if entry is not None or isinstance(error, KeyboardInterrupt):  # Otherwise the fault may be torchward's.
        error.__traceback__ = entry


def _range_of(items: object) -> range | None:
    """Return the range that a loop runs over, directly or through tqdm."""
    inner = getattr(items, "iterable", None) if type(items).__module__.startswith("tqdm") else items
    return inner if isinstance(inner, range) else None


def _are_separate_statements(one: _CallPath, other: _CallPath) -> bool:
    """Whether two chains of calls part in the user's code, so that all that the first returned is in variables."""
    for (code, line), (other_code, other_line) in zip(one, other, strict=False):
        if code is not other_code or line != other_line:
            return code is other_code and code.co_filename in sources.files
    return False


def _reads_before_call(code: CodeType, line: int) -> bool:
    """Whether a statement such as `total += train()` holds a variable's value while its call runs."""
    return code.co_filename in sources.files and line in sources.files[code.co_filename].rewritten.combining_lines
