from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.checkpoint import WITHOUT_THE_CHECKPOINT, check_file, resume_from_older
from torchward.causes.signs import NO_FRAMES, RAISED, RESTORING, SAVING, certain, errno, in_frames, likely

_READING_INDEX = in_frames(
    "reading the index of a distributed checkpoint", r"checkpoint/state_dict_loader\.py:local_step$", innermost=True
)
_PARTS = (
    ".distcp",
    ".metadata",
    "trainer_state.json",
    "-of-#.safetensors",
    "-of-#.bin",
    "_optim_states.pt",
    "_model_states.pt",
    "model_optim_rng.pt",
    "checkpoint-#/optimizer.",
    "checkpoint-#/scheduler.",
    "checkpoint-#/rng_state",
    "checkpoint-#/model.safetensors",
    "checkpoint-#/pytorch_model",
    "_world_size_#_rank_",
)


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield from resume_from_older(situation)
    yield Fix("If it was downloaded or copied, copy all of it again, including hidden files.")
    yield Fix("If each node saved to its own disk, gather every node's files in one folder.")


CAUSE = Cause(
    id="checkpoint-incomplete",
    summary="A record, shard or file of the checkpoint is missing.",
    explanation="""The parts that exist are valid, but one part was never written or never copied. An interrupted
    `torch.save` leaves a valid zip that lacks some tensors. An interrupted `Trainer` leaves a folder without
    `trainer_state.json`. `torch.distributed.checkpoint` writes its hidden `.metadata` file last.""",
    signs=(
        likely(
            "failed locating file data/#",
            "failed locating file version",
            "There is no item named */data/#",
            "There is no item named */data.pkl",
            "failed locating file .data/version",
            "file not found: */data/#",
            "file not found: */version",
            'Expected hasRecord("version")',
            or_else=("checkpoint-corrupt",),
        ),
        likely(errno(2), given=_PARTS, unless=(SAVING,)),
        certain("does not appear to have a file named *-of-#", "does not appear to have files named"),
        likely("is not a distributed checkpoint", "metadata is None", during=(RESTORING, NO_FRAMES)),
        likely("AssertionError", during=(_READING_INDEX,)),  # torch 2.9's error for a missing `.metadata`.
        likely("Unable to find 'latest' file at", given=(RAISED,)),  # As a warning, it only means a first run.
        likely(
            "Can't find a valid checkpoint at",
            "can't find *_optim_states.pt",
            "Expected # of '*_optim_states.pt'",
            "assert len(self.ckpt_list) > 0",
            "Missing ZeRO* checkpoint* for *rank",
            "checkpoint model/optimizer rank sets do not match",
            "[deepspeed] failed to resume from checkpoint",
            "IncompleteSnapshotError",
            "The following shards are missing",
            "Missing files in checkpoint",
            "Weights were not found for shard",
        ),
    ),
    fixes=_fixes,
    confirm=check_file,
    follows=(Trait.FAILED_WRITE, "unpicklable-object"),
    traits=Trait.DAMAGED_FILE,
    later_errors=WITHOUT_THE_CHECKPOINT,
    inspect="checkpoint",
    load_caveat="has no RNG state",
)
