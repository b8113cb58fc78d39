"""Decide whether an exception that matches no cause shows a mistake in the program."""

from torchward.diagnosis.events import FailureEvent
from torchward.diagnosis.parse.frames import user_frame
from torchward.findings.patterns import lazy_compile

# These mean a mistake wherever they are raised.
_ALWAYS = lazy_compile(
    r"(?:Name|UnboundLocal|Syntax|Indentation|Tab|Recursion)Error\b"
    r"|(?:Runtime|Value|Index|Type)Error: .{0,300}?"
    r"(?:\b(?:shapes?|dtype|scalar type|[Dd]imension|same device|grad_fn)\b"
    r"|size of tensor|[Ss]izes? (?:mismatch|of tensors)|(?:equal|batch_|[Tt]arget )size|equal size|\d channels"
    r"|out of (?:bounds|range in self)|Input type \(|inplace operation|graph a second time|single memory location)"
)
# In a library these often mean a wrong version or a bad file, and a `raise` of the script's own can mean anything.
_IN_OWN_CODE = lazy_compile(r"(?:Key|Index|Type|Value|Attribute|ZeroDivision)Error\b(?!: (?:partially \w+ )?module)")


def is_mistake(error: FailureEvent) -> bool:
    """Return true only with evidence: the kind of the error, or a slip on a line of the user's own."""
    if _ALWAYS.match(error.text):
        return True
    frame = user_frame(error.frames[-1:])
    return bool(frame and not frame.source.startswith("raise") and _IN_OWN_CODE.match(error.text))
