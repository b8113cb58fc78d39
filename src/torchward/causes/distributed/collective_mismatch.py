import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain, likely

_UNUSED = ("finished reduction", "not used in producing", "did not receive grad")
_MARKED_TWICE = ("ready only once", "ready twice")
_OTHER_MODEL = ("same model across", "same param in process")


def _details(situation: Situation) -> Iterator[str]:
    pattern = r"did not receive grad for rank (\d{1,6}): ([\w., ]{1,200}?)(?= Parameter| In addition|$)"
    if found := re.search(pattern, situation.message):
        yield f"On rank {found[1]}, these parameters got no gradient: {found[2].strip()}"


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.says("graph has changed"):
        yield Fix("The model uses other parameters from step to step, so turn DDP's static_graph off.")
    elif situation.says(*_UNUSED):
        yield _find_unused(situation)
        yield Fix("Faster: make every parameter take part in the loss, or set requires_grad=False on the others.")
        yield Fix("Call backward after every forward pass with gradients, on every rank. Evaluate under no_grad.")
        yield from situation.set_variables("Have the error name the parameters.", TORCH_DISTRIBUTED_DEBUG="DETAIL")
        return
    elif situation.says(*_MARKED_TWICE):
        yield Fix("If the model uses activation checkpointing, make that non-reentrant.", "use_reentrant=False")
        yield Fix("If each step uses the same parameters, tell DDP so.", "static_graph=True")
        yield Fix("Use each parameter only inside the forward pass of the DDP model.")
        return
    elif situation.says(*_OTHER_MODEL):
        yield Fix("Build the same model on every rank, with the same frozen parameters, before wrapping it in DDP.")
        yield Fix(
            "If one rank has 0 parameters, the ranks were out of step. Look for a collective that only some call."
        )
    elif situation.says("finished"):
        yield Fix("Give every rank the same number of batches: use a DistributedSampler, and skip none on one rank.")
        yield Fix("If their inputs must be uneven, put the training loop in DDP's join.", "with model.join():")
        yield Fix("Call no collective under a condition such as `if rank == 0`.")
        return
    if situation.says("preamble", "truncated", "shapes", "elements"):
        yield Fix("Give a collective tensors of the same size on every rank. Pad them, or use all_gather_object.")
    yield Fix("Make the same collective calls in the same order on every rank, with none under `if rank == 0`.")
    if not situation.says("CollectiveFingerPrint", " called "):
        text = "Have torch compare the ranks' calls, and name the first that differs."
        yield from situation.set_variables(text, TORCH_DISTRIBUTED_DEBUG="DETAIL")


def _find_unused(situation: Situation) -> Fix:
    text = "Let DDP look for the parameters that a step does not use."
    if situation.says("LightningModule") or situation.raised_in("lightning"):
        return Fix(f"{text} Give the Trainer this argument.", 'strategy="ddp_find_unused_parameters_true"')
    if situation.raised_in("/transformers/trainer"):
        return Fix(f"{text} Give TrainingArguments this one.", "ddp_find_unused_parameters=True")
    if situation.raised_in("/accelerate/"):
        setting = "kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]"
        return Fix(f"{text} Give the Accelerator this argument.", setting)
    return Fix(f"{text} Give DistributedDataParallel this argument.", "find_unused_parameters=True")


CAUSE = Cause(
    id="collective-mismatch",
    summary="The ranks did not make the same collective calls, so a restart would fail in the same way.",
    explanation="""Every rank must call the same collectives in the same order, with tensors of the same size. Here the
    ranks took different branches, built different models, or had different numbers of batches. DDP also counts on
    exactly one gradient for each parameter in each step, and stops when a parameter gets none, or two.""",
    signs=(
        certain(
            "Detected mismatch between collectives on ranks",
            "Collectives differ in the following aspects",
            "Expected to have finished reduction in the prior iteration",
            "has parameters that were not used in producing",
            "indices which did not receive grad for rank",
            "Parameters which did not receive grad for rank",
            "Your training graph has changed in this iteration",
            "Expected to mark a variable ready only once",
            "has been marked as ready twice",
            "DDP expects same model across all ranks",
            "appears not to match sizes of the same param in process",
            "appears not to match strides of the same param in process",
            "Forward order differs across ranks",
            "Detected a disagreement on list",
            "disagreement between rank0 and rank",
            "Cannot apply desired operation due to shape mismatches",
        ),
        likely(
            "op.preamble.length <= op.nbytes",
            "Received data size doesn't match expected size",
            "Is there a distributed collective mismatch in your code",
            "mismatch in collective sizes or environment settings",
            "collective mismatch error",
            "gradient which is undefined, but still allreduced by DDP",
            "Message truncated : receiv* bytes instead of",
            or_else=("network-fault",),
        ),
    ),
    fixes=_fixes,
    details=_details,
    explains=("network-fault", "collective-timeout", "peer-lost"),
)
