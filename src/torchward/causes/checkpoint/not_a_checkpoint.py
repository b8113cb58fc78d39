from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.checkpoint import WITHOUT_THE_CHECKPOINT, check_file, first_byte
from torchward.causes.signs import certain, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix(
        "Download it again from a direct link: /resolve/ rather than /blob/ on the Hugging Face Hub, the raw file on "
        "GitHub, gdown for Google Drive. With `curl --fail --location`, an error page is not saved as the file."
    )
    show = "Get-Content {file} -TotalCount 5" if situation.on("windows") else "head -c 300 {file}"
    yield Fix("Read the start of the file. It usually says why the download was refused.", situation.shell(show))


CAUSE = Cause(
    id="not-a-checkpoint",
    summary="The file is a web page or other text, saved under a checkpoint's name.",
    explanation="""The download returned a login page, a quota notice or an error page, and that was saved in place of
    the weights. torch's advice to turn off `weights_only` does not help, and is unsafe.""",
    signs=(
        certain(*first_byte(ord("<"))),
        likely(
            *first_byte(*b"\n\r{[!-45E", 0xEF),
            "Unsupported operand 111",  # The second letter of "Not Found".
            "invalid load key, n.",
            "invalid load key, r.",
            or_else=("checkpoint-corrupt", "wrong-loader"),
        ),
    ),
    fixes=_fixes,
    confirm=check_file,
    traits=Trait.WRONG_FORMAT,
    later_errors=WITHOUT_THE_CHECKPOINT,
    inspect="file",
)
