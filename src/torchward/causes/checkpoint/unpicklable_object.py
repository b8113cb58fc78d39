from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import SAVING, SPAWNING, Priority, certain, in_frames, likely

_COPYING = in_frames("in `copy.deepcopy`", r"/copy\.py:", innermost=True)
_PICKLE_ERRORS = (
    "Can't pickle",
    "cannot pickle",
    "pickle.PicklingError",
    "Can't get local object",
    "objects cannot be pickled",
    "PickleError: * cannot be pickled",
    "containing pointers cannot be pickled",
    "cannot be passed between processes or pickled",
    "cannot serialize a * larger than 4GiB",
    "Cowardly refusing to serialize non-leaf tensor",
    "TypeError: cannot serialize",
    "Tried to serialize object * which does not have a __getstate__",
    "Serialization of parametrized modules is only supported through state_dict",
    "objects should only be shared between processes through inheritance",
    "no default __reduce__ due to non-trivial __cinit__",
)


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix(
        "If the job was saving, save state dicts instead of live objects.",
        'torch.save({"model": model.state_dict()}, path)',
    )
    yield Fix(
        "In objects that must be pickled, such as a dataset, replace lambdas and inner functions with top-level "
        "ones, and open files and locks on first use."
    )
    yield Fix(
        "If the job was starting workers, you can also load data without them.", "DataLoader(dataset, num_workers=0)"
    )


CAUSE = Cause(
    id="unpicklable-object",
    summary="An object cannot be pickled, such as a lambda, a lock or an open file.",
    explanation="""`torch.save` pickles everything that it is given, and so does starting a worker with `spawn`. Without
    torchward, a save that fails this way has already emptied the old file, and leaves a small zip without `data.pkl` in
    its place.""",
    signs=(
        certain(*_PICKLE_ERRORS, during=(SAVING,)),
        likely(*_PICKLE_ERRORS, unless=(_COPYING,)),
        likely("EOFError: Ran out of input", during=(SPAWNING,), priority=Priority.LAST_RESORT),
    ),
    fixes=_fixes,
)
