from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.checkpoint import WITHOUT_THE_CHECKPOINT, check_file, first_byte
from torchward.causes.signs import certain, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    pull = situation.shell("git lfs install; git -C {folder} lfs pull") or situation.shell(
        "git lfs install; git lfs pull"
    )
    yield Fix("Fetch the real files, in the repository that it came from.", pull)
    yield Fix("For the Hugging Face Hub, download with its client, `hf download`, instead of git.")


CAUSE = Cause(
    id="git-lfs-pointer",
    summary="The file is a Git LFS pointer, not the real weights.",
    explanation="""A repository that was cloned without Git LFS has about 130 bytes of text in place of each large file.
    The text starts with `version`, and the loader fails on the `v`. torch's advice to turn off `weights_only` does not
    help, and is unsafe.""",
    signs=(
        certain(*first_byte(ord("v")), "cloned a repository without having git-lfs installed"),
        likely("version https://git-lfs.github.com/spec", "invalid magic characters 'vers'"),
        likely(
            "HeaderTooLarge",
            "deserializing header: header too large",
            or_else=("not-a-checkpoint", "wrong-loader", "checkpoint-corrupt"),
        ),
    ),
    fixes=_fixes,
    confirm=check_file,
    traits=Trait.WRONG_FORMAT,
    later_errors=WITHOUT_THE_CHECKPOINT,
    inspect="file",
)
