from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import SPAWNING, Priority, certain, errno, in_frames, likely

_REIMPORTING = in_frames(
    "a new process that starts another while it imports the main script",
    r":_check_not_importing_main|:_fixup_main_from_\w+\n[\s\S]*:get_preparation_data",
)


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix(
        "Move the script's work into a function, and call it like this:", 'if __name__ == "__main__":\n    main()'
    )
    yield Fix("Or load data without workers.", "DataLoader(dataset, num_workers=0)")


CAUSE = Cause(
    id="missing-main-guard",
    summary="The script starts processes from its top level, so each new process ran the script again.",
    explanation="""With `spawn` or `forkserver`, each worker imports the main script. These are the default on Windows
    and macOS, and on Linux from Python 3.14. Any code that is not under `if __name__ == '__main__'` then runs again in
    every worker.""",
    signs=(
        certain(
            "An attempt has been made to start a new process before",
            "has finished its bootstrapping phase",
            "forgotten to use the proper idiom in the main module",
            "Attempt to start a new process before the current process",
            'The "freeze_support()" line can be omitted',
        ),
        likely(errno(32), during=(SPAWNING,), or_else=("host-oom",), priority=Priority.LAST_RESORT),
        certain(_REIMPORTING),
    ),
    fixes=_fixes,
)
