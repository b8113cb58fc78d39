from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import (
    LOSS_STAYS_NAN,
    NAMES_NAN,
    RAISED,
    WARNED,
    Priority,
    asserting,
    certain,
    in_frames,
    likely,
    possible,
)

_BAD_OUTPUT = (
    "and/or inf values",
    "invalid values",
    "was produced in",
    "probability tensor",
    "values in tensor",
    "logits",
)


def _fixes(situation: Situation) -> Iterator[Fix]:
    precision = Fix("If the job computes in float16, use bfloat16 or float32. float16 overflows at 65,504.")
    is_overflow = situation.find(r"(?i)loss scale|grad_scale|probability tensor|all NaNs|float16|fp16")
    if is_overflow:
        yield precision
    if function := situation.find(r"Function '(\w{1,60}?)Backward\d?' returned nan"):
        yield Fix(f"Keep the input of {function} where its gradient is finite, for example with clamp().")
    yield Fix(
        "Go back to a checkpoint from before the loss diverged. Lower the learning rate, and clip the gradients.",
        "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
    )
    if not is_overflow:
        yield precision
    yield Fix("Check that step's batch for NaN, and for samples whose labels are all empty or ignored.")
    if not function:
        yield Fix("Find the first operation that gives NaN. This is slow.", "torch.autograd.set_detect_anomaly(True)")


CAUSE = Cause(
    id="non-finite-loss",
    summary="The loss, or the model's output or gradients, became NaN or infinite.",
    explanation="""Training diverged, float16 overflowed, or a batch held a value that the loss cannot take. Once NaN is
    in the weights it stays, and later checkpoints have it too. A step that a gradient scaler skips is normal, and is
    not this.""",
    signs=(
        certain(
            "Loss became infinite or NaN",
            "returned nan values in its",
            "Loss is nan, stopping training",
            "Current loss scale already at minimum",
            "is non-finite, so it cannot be clipped",
            "Training has diverged",
            "Loss is inf, stopping training",
            "Minimum loss scale reached",
            "found NaN in local",
            "gradients are Nan/Inf",
            "Model diverged with loss = NaN",
            "NaN persisted for # epochs",
            unless=(WARNED,),
        ),
        likely(
            "non-finite loss, ending training",
            "Monitored metric * is not finite",
            "NaN loss, exiting",
            "grad_scale is too small, exiting",
        ),
        likely(
            NAMES_NAN,
            given=("FloatingPointError", "loss", "gradient", "grad_norm", "grad norm", *_BAD_OUTPUT),
            unless=(
                WARNED,
                "Tensor-likes",
                "NameError",
                "AttributeError",
                "TypeError",
                "KeyError",
                "ImportError",
                "NotFoundError",
            ),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            "loss is inf",
            "loss diverged",
            "loss exploded",
            "loss explosion",
            during=(RAISED,),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            "AssertionError",
            given=asserting("not *isnan(*loss", "not *loss*.isnan(", "*isfinite(*loss", "*loss*.isfinite("),
            priority=Priority.SIDE_EFFECT,
        ),
        likely("matrix contains invalid numeric entries", "cost matrix is infeasible", priority=Priority.SIDE_EFFECT),
        likely(LOSS_STAYS_NAN, priority=Priority.LAST_RESORT),
        possible("Input contains NaN", "cannot convert float NaN to integer"),
        likely(
            "loss is NaN",
            "NaN loss",
            "NaN in loss",
            "NaN * found in loss",
            "NaN detected in loss",
            given=("stop", "exit", "abort", "terminat"),
            unless=("skip", "if the", "if loss", "_on_"),
        ),
        # A scaler that has come down this far has skipped every step for a long time.
        likely("reducing loss scale to 0.0", "reducing loss scale to #e-", priority=Priority.LAST_RESORT),
        likely(
            "ZeroDivisionError", during=(in_frames("in apex's loss scaler", r"apex/amp/scaler\.py", innermost=True),)
        ),
    ),
    fixes=_fixes,
)
