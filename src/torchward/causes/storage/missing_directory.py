from collections.abc import Iterator
from errno import ENOENT, ENOTDIR

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import EXECUTING, SAVING, Priority, certain, errno, likely, winerror
from torchward.causes.storage import SHARED_MEMORY


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.on("colab") and "/drive/" in (situation.path or "/drive/"):
        yield Fix("If it is on Google Drive, mount Drive first.", 'google.colab.drive.mount("/content/drive")')
    then = ", and save again: your variables are still in memory." if situation.job.in_notebook else "."
    make = "mkdir {folder}" if situation.on("windows") else "mkdir -p {folder}"
    yield Fix(f"Create the folder{then}", situation.shell(make))
    yield Fix("Have the code create it before it saves.", "Path(path).parent.mkdir(parents=True, exist_ok=True)")


CAUSE = Cause(
    id="missing-directory",
    summary="The folder that the job tried to write into does not exist.",
    explanation="""`torch.save` and `open` create a file, but not its folder. A relative path starts from the working
    directory, which launchers and Hydra may change. A `/` in the name of a metric or a run also adds a folder to the
    path.""",
    signs=(
        certain("Parent directory * does not exist", "Cannot save file into a non-existent directory"),
        certain("open file failed with strerror: No such file", "open file failed with error code: 3"),
        likely(
            errno(2),
            errno(20),
            winerror(3),
            given=(SAVING, "Error while serializing", "Unable to * create file"),
            unless=(*SHARED_MEMORY, EXECUTING),
        ),
        likely("cannot create *: No such file or directory", unless=SHARED_MEMORY, priority=Priority.LAST_RESORT),
        likely(
            "RuntimeError: File * cannot be opened",
            "PytorchStreamWriter failed opening archive",
            or_else=("permission-denied", "read-only-filesystem"),
        ),
        likely(winerror(3), given=("->",)),
    ),
    fixes=_fixes,
    confirm=lambda situation: Fix("Check that the folder exists and who owns it.", situation.shell("ls -ld {folder}")),
    traits=Trait.REFUSED_WRITE | Trait.SINGLE_FILE,
    errnos=(ENOENT, ENOTDIR),
    inspect="folder",
)
