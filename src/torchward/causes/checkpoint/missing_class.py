import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import HALF_BUILT_OBJECT, LOADING, NO_FRAMES, SPAWNING, certain, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    if "(built-in)" in situation.message:
        yield Fix("Move the class to a .py file and import it. Spawned workers cannot see classes in a notebook.")
    if module := re.search(r"No module named '?([\w.]+)", situation.message):
        yield Fix(f"Install {module[1]}, or add the project that contains it to PYTHONPATH.")
    elif name := re.search(r"attribute '(\w+)'", situation.message):
        yield Fix(f"Define or import {name[1]} where the checkpoint expects it, in the version that saved it.")
    else:
        yield Fix("Load it with the same code and package versions that saved it.")
    yield Fix("Then save only the weights, which load without the class.", "torch.save(model.state_dict(), path)")


CAUSE = Cause(
    id="missing-class",
    summary="A pickled object names a class or module that this process does not have.",
    explanation="""A pickle stores the name of an object's class, not its code. Loading imports that name, so a saved
    model object fails to load if its class was moved or renamed, or was defined in the training script's
    `__main__`.""",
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
    later_errors=HALF_BUILT_OBJECT,
)
