from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.offer_upgrade:
        yield Fix("Upgrade safetensors.", 'pip install --upgrade "safetensors>=0.8"')
    yield Fix("Until then, use `torchward run`, or give each save a new name.")


CAUSE = Cause(
    id="unsafe-overwrite",
    summary="A failed save would destroy the checkpoint that it replaces.",
    explanation="""Before version 0.8, safetensors empties the old file and then writes the new one. A full disk or a
    kill in between loses both. `torchward run` protects these saves.""",
    signs=(),
    fixes=_fixes,
)
