from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.offer_upgrade:
        yield Fix("Upgrade safetensors.", situation.shell('pip install --upgrade "safetensors>=0.8"'))
    guard = "" if situation.under_run or situation.on("notebook") else ", or start the job with `torchward run`"
    yield Fix(f"Until then, give each save a new name{guard}.")


CAUSE = Cause(
    id="unsafe-overwrite",
    summary="A failed save would destroy the checkpoint that it replaces.",
    explanation="""Before version 0.8, safetensors empties the old file and then writes the new one. A full disk or a
    kill in between loses both. `torchward run` protects these saves.""",
    signs=(),
    fixes=_fixes,
)
