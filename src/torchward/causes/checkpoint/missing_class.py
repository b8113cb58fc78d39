import re
from collections.abc import Iterator

from torchward.causes.cause import Cause
from torchward.causes.signs import HALF_BUILT_OBJECT, LOADING, NO_FRAMES, SPAWNING, certain, likely
from torchward.causes.situation import Situation
from torchward.findings import Fix


def _fixes(situation: Situation) -> Iterator[Fix]:
    if "(built-in)" in situation.message:
        yield Fix(
            "Move the class out of the notebook into a .py file, and import it: spawned workers can see only that."
        )
    if module := re.search(r"No module named '?([\w.]+)", situation.message):
        yield Fix(f"Install {module[1]}, or load from the project that has it: its folder must be on PYTHONPATH.")
    elif name := re.search(r"attribute '(\w+)'", situation.message):
        yield Fix(f"Define or import {name[1]} where the checkpoint expects it, in the version that saved it.")
    else:
        yield Fix("Load it with the same code and package versions that saved it.")
    yield Fix("Then save only the weights, which need no class.", "torch.save(model.state_dict(), path)")


CAUSE = Cause(
    id="missing-class",
    summary="A pickled object names a class or module that this process does not have.",
    explanation="""A pickled object holds its class's name, not its code. Loading imports that name, so a whole saved
    model breaks when its class is moved or renamed, or lived in the training script's `__main__`.""",
    signs=(
        certain(
            "Can't get attribute * on <module",
            "No module named",
            "ImportError: cannot import name",
            "AttributeError: module * has no attribute",
            "'module' object has no attribute",
            during=(LOADING,),
        ),
        likely("Can't get attribute", during=(LOADING, NO_FRAMES, SPAWNING)),
        likely("cannot instantiate * on your system", during=(LOADING,)),
        likely("Unknown type name '__torch__", "appears to be an Ultralytics YOLOv5 model"),
    ),
    fixes=_fixes,
    follows=("checkpoint-too-new",),
    restart_helps=False,
    later_errors=HALF_BUILT_OBJECT,
)
