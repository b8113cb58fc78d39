"""Iterators. Python cannot create a generator in mid-run, so the resumed job's own is moved to the saved position."""

import gc
import inspect
import itertools
import operator
import sys
import warnings
from collections import Counter, deque
from contextlib import suppress
from types import CellType
from typing import Any

from torchward.resume import frames, internals
from torchward.resume.state import loaders
from torchward.resume.state.kind import MISSING, CannotRestore, Materials, ObjectKind, SavedObject, Slots, is_scalar

_MAX_ITEMS_TO_REACH_A_YIELD = 100_000
_FINISHED = -2
_RANGE_ITERATORS = (type(iter(range(0))), type(iter(range(1 << 70))))
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (iter, reversed, enumerate, zip, map, filter)}
_FACTORIES |= {name: each for name, each in vars(itertools).items() if isinstance(each, type) and name[0] != "_"}


class IteratorKind(ObjectKind):
    is_iterator = True
    is_mutable = False

    def is_fixed(self, key: Any) -> bool:
        return True


class GeneratorKind(IteratorKind):
    """Its slots are its variables, and under negative numbers its cells and the iterators of its `for` loops."""

    is_mutable = True

    def slots(self, value: Any) -> Slots:
        if (frame := value.gi_frame) is None or value.gi_running:
            return {}
        variables = {name: each for name, each in frames.read(frame).items() if name not in value.gi_code.co_freevars}
        held = gc.get_referents(value if sys.version_info >= (3, 11) else frame)
        unnamed = Counter(map(id, held))
        unnamed.subtract(id(each) for name, each in variables.items() if name not in value.gi_code.co_cellvars)
        hidden = [each for each in held if isinstance(each, CellType) or hasattr(type(each), "__next__")]
        hidden = list({id(each): each for each in hidden if unnamed[id(each)] > 0}.values())
        return variables | {index - len(hidden): each for index, each in enumerate(hidden)}

    def fingerprint(self, value: Any) -> Any:
        state, code = inspect.getgeneratorstate(value), value.gi_code
        line = {inspect.GEN_CREATED: -1, inspect.GEN_CLOSED: _FINISHED}.get(state)
        return code.co_name, value.gi_frame.f_lineno - code.co_firstlineno if line is None else line

    def payload(self, value: Any, _: list[Any], /) -> Any:
        return *self.fingerprint(value), [_remaining(each) for each in self._loops(value)]

    def is_fixed(self, key: Any) -> bool:
        return isinstance(key, int)

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return bool(live.gi_code.co_name == saved.payload[0])

    def seek(self, live: Any, saved: SavedObject) -> None:
        if saved.payload[1] == _FINISHED:
            live.close()
        with loaders.standing_in():
            self._run_to_yield(live, saved)
            # An inner loop iterates over what the outer loop's item gave it, so have the generator take that item.
            for level, remaining in enumerate(saved.payload[2]):
                loops = self._loops(live)
                if len(loops) == len(saved.payload[2]) and None not in map(_remaining, loops[level:]):
                    self._move_loop(live, saved, level, remaining)

    def _loops(self, generator: Any) -> list[Any]:
        hidden = (each for key, each in self.slots(generator).items() if isinstance(key, int))
        return [each for each in hidden if not isinstance(each, CellType)]

    def _run_to_yield(self, live: Any, saved: SavedObject) -> None:
        for _ in range(_MAX_ITEMS_TO_REACH_A_YIELD if saved.payload[1] >= 0 else 0):
            if live.gi_running or self.fingerprint(live) == saved.payload[:2] or next(live, MISSING) is MISSING:
                break

    def _move_loop(self, live: Any, saved: SavedObject, level: int, remaining: int | None) -> None:
        def finish(loops: list[Any]) -> None:
            for each in loops:
                deque(each, maxlen=0)
            next(live, None)
            self._run_to_yield(live, saved)

        loops = self._loops(live)
        if remaining is None:
            return
        cannot_go_back = type(loops[level]) in _RANGE_ITERATORS and sys.version_info >= (3, 12)
        if cannot_go_back and level == 0 and remaining > operator.length_hint(loops[0]):
            finish(loops)  # An endless generator starts the range again.
            loops = self._loops(live)
        if loops[level + 1 :] and (gap := operator.length_hint(loops[level]) - remaining) > 0:
            loaders.skip(loops[level], gap - 1)
            finish(loops[level + 1 :])

    def create(self, materials: Materials) -> Any:
        if materials.saved.payload[1] == _FINISHED:
            return iter(())
        raise CannotRestore("it is a generator that the script does not create on its way to this position")

    def load(self, value: Any, materials: Materials) -> None:
        if self.fingerprint(value) != materials.saved.payload[:2]:
            raise CannotRestore("it is a generator that cannot be brought to the same `yield`")

    def fill(self, value: Any, slots: Slots) -> None:
        now = self.slots(value)
        if any(now.get(key) is not each for key, each in slots.items() if isinstance(key, int)):
            raise CannotRestore("it is a generator whose inner loop cannot be brought to the same item")
        if now:
            frames.write(value.gi_frame, {key: each for key, each in slots.items() if isinstance(key, str)})


def _remaining(iterator: Any) -> int | None:
    """Return how many items an iterator over a built-in sequence has left, or None for any other iterator."""
    is_builtin = type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__")
    return operator.length_hint(iterator) if is_builtin else None


class RangeIteratorKind(IteratorKind):
    """Its fingerprint is the range that remains. With `--accept-changes`, the range may end elsewhere."""

    accepts_other_end = False

    def fingerprint(self, value: Any) -> Any:
        _, (whole,), *index = value.__reduce__()
        return whole.start + ((index and index[0]) or 0) * whole.step, whole.stop, whole.step

    def create(self, materials: Materials) -> Any:
        live, (start, stop, step) = materials.live, materials.saved.payload
        if live is not MISSING:
            whole = live.__reduce__()[1][0]  # From Python 3.12, this starts at the next value.
            live.__setstate__(max((start - whole.start) // step, 0))
            now = self.fingerprint(live)
            if now[::2] == (start, step) and (self.accepts_other_end or range(*now) == range(start, stop, step)):
                return live
        return iter(range(start, stop, step))


def reduce_iterator(value: Any) -> tuple[Any, ...] | None:
    """Return how pickle would rebuild an iterator of `builtins` or `itertools`, or None."""
    with warnings.catch_warnings(), suppress(TypeError):
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.14 drops this for itertools.
        factory, arguments, *state = value.__reduce__()
        if _FACTORIES.get(name := getattr(factory, "__name__", "")) is factory:
            return name, arguments, state[0] if state else None
    return None


class BuiltinIteratorKind(IteratorKind):
    """An iterator over a sequence, or one such as `enumerate` or `itertools.cycle`. It is rebuilt if it has to be."""

    def slots(self, value: Any) -> Slots:
        _, arguments, state = reduce_iterator(value) or ("", (), None)
        parts = dict(enumerate(state if type(state) is tuple else [state]))
        return dict(enumerate(arguments)) | {f"state {index}": each for index, each in parts.items()}

    def fingerprint(self, value: Any) -> Any:
        factory, _, state = reduce_iterator(value) or ("", (), None)
        return factory, type(state) is tuple

    def seek(self, live: Any, saved: SavedObject) -> None:
        if type(live) not in (enumerate, itertools.count, itertools.islice):
            return
        key = 1 if type(live) is enumerate else 0 if type(live) is itertools.count else "state 0"
        if type(now := self.slots(live).get(key)) is type(saved.slots.get(key)) is int:
            step = self.slots(live).get(1, 1) if type(live) is itertools.count else 1
            loaders.skip(live, max(int((saved.slots[key] - now) // step), 0))

    def create(self, materials: Materials) -> Any:
        slots, live, (factory, has_tuple) = materials.slots(), materials.live, materials.saved.payload
        state = tuple(each for key, each in slots.items() if isinstance(key, str))
        if live is not MISSING:
            if factory in ("iter", "reversed") and type(state[0]) is int and _is_same(self.slots(live)[0], slots[0]):
                live.__setstate__(state[0])
            if self._has_slots(live, slots):
                return live
        if any(each is MISSING for each in slots.values()):
            raise CannotRestore("it iterates over something that cannot be restored")
        iterator = _FACTORIES[factory](*(each for key, each in slots.items() if isinstance(key, int)))
        if state != (None,):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                iterator.__setstate__(state if has_tuple else state[0])
        return iterator

    def _has_slots(self, live: Any, slots: Slots) -> bool:
        def same(one: Any, other: Any) -> bool:
            # After its first pass, `cycle` describes itself with a new iterator each time.
            is_described = type(live) is itertools.cycle and type(one) is type(other) is type(iter([]))
            return _is_same(one, other) or (is_described and self._has_slots(one, self.slots(other)))

        now = self.slots(live)
        return now.keys() == slots.keys() and all(same(now[key], slots[key]) for key in now)


def _is_same(one: Any, other: Any) -> bool:
    """Whether one sequence can stand for the other. Lists that are equal now might not stay so."""
    if type(one) is not type(other) or one is other:
        return one is other
    is_constant = is_scalar(one) or (type(one) is tuple and all(map(is_scalar, one + other)))
    return (is_constant or (type(one) is list and not one)) and bool(one == other)


class CountedIteratorKind(IteratorKind):
    """An iterator over a dict, a set or a deque, which only tells how many items remain."""

    def fingerprint(self, value: Any) -> Any:
        return operator.length_hint(value)

    def create(self, materials: Materials) -> Any:
        live, remaining = materials.live, materials.saved.payload
        if live is MISSING or self.fingerprint(live) < remaining:
            raise CannotRestore("it is an iterator that cannot be moved back")
        loaders.skip(live, self.fingerprint(live) - remaining)
        return live


class LoaderIteratorKind(IteratorKind):
    """The restore itself rewinds it, because that needs the restored loader."""

    is_mutable = True

    def slots(self, value: Any) -> Slots:
        epoch = loaders.epoch_of(value)
        assert epoch is not None
        slots = {"loader": epoch.loader, "in flight": list(epoch.in_flight)}
        if epoch.is_finished:
            return slots
        stream = internals.stream_iterator(value)
        return slots | ({"stream": stream} if epoch.is_stream else {"sampler": internals.sampler_iterator(value)})

    def payload(self, value: Any, tensors: list[Any]) -> Any:
        epoch = loaders.epoch_of(value)
        assert epoch is not None
        return loaders.position(epoch)

    def is_fixed(self, key: Any) -> bool:
        return key in ("sampler", "stream")

    def fill(self, value: Any, slots: Slots) -> None:
        sampler = slots.get("sampler", internals.sampler_iterator(value) if "stream" in slots else iter(()))
        internals.set_iterators(value, sampler, slots.get("stream"))
        loaders.resume(value, slots["in flight"])


def reading_position(file: Any) -> tuple[Any, ...] | None:
    with suppress(OSError):  # A text file cannot tell while it is being iterated.
        return file.name, getattr(file, "encoding", None), file.tell()
    return None


class InputFileKind(IteratorKind):
    def fingerprint(self, value: Any) -> Any:
        return reading_position(value)

    def create(self, materials: Materials) -> Any:
        file, (path, encoding, offset) = materials.live, materials.saved.payload
        if file is MISSING or file.closed or file.name != path:
            file = open(path, "r" if encoding else "rb", encoding=encoding)  # noqa: SIM115
        file.seek(offset)
        return file
