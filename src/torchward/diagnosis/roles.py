"""What kind of line this is: an exception, code, a warning, a report of progress or of success."""

import re

_CLASS = (
    r"(?:\w+\.){0,12}\w{0,60}?(?:\w(?:Error|Interrupt)|Exception|SystemExit|BadZip[Ff]ile|BadGzipFile|StopIteration)"
    r"|(?:\w+\.){1,12}(?:[eE]rror|Empty|Timeout|RemoteTraceback|DamagedCheckpoint)"
)
_EXCEPTION = re.compile(rf"(?<![\w./\\-])(?:{_CLASS})(?:\(\w+\))?(?P<end>:(?!:)|$|(?=\([\"'\d]))")
_ANY_CLASS = re.compile(r"(?:\w+\.)*[A-Z]\w*[a-z]\w*(?:: |:?$)|(?:\w+\.)+\w+: ")
_BEFORE_NO_EXCEPTION = re.compile(r"(?:\b(?:except|raise|class|import|as)\b[\w ,.(]*|\w\(f?[\"'][^\"']*|^\s*#.*)$")

_CODE = re.compile(
    r"\s*(?:#(?!\d|#)|(?:raise|assert|return|def|elif|except|import) \S|(?:if|with|for|while) .*:$"
    r"|[\w.]*(?:print|warn|warning|info|debug|error|exception|write)\(f?[\"']|[\w.\[\], ]{1,80} [+|]?= \S*[(\[\"'])"
)
NUMBERED_CODE = re.compile(r"\s*(?:(?P<current>-+>|\u2771) *\d+|\d{1,5}(?=\s|$))[ \u2502]*(?P<code>.*)")
_SETTING = re.compile(
    r"\s*(?:[-{]\s?)?[\"']?[\w.-]{1,60}[\"']?\s?(?::\s?[\"'\[{]|=\S)|.*\bNamespace\(|.{0,200}?\{['\"]\w+['\"]: "
)
_REPORT_KEY = re.compile(
    r"(?:^|[\s{\"'])(?:err|exc|message|msg|reason|detail|status|state|log\b|evalue)|Errno|Error\b|OOMK", re.I
)

_WARNING = re.compile(r"(?<!NCCL )\bWARN(?:ING)?\b|\w*Warning\b|^warning\b|\[[WI]\d{0,4} |\b(?:INFO|DEBUG)\b")
_DEALT_WITH = re.compile(
    r"retry|trying again|skip|ignor|fall(?:ing|s|) ?back|continuing|recover|reducing|will try|halving", re.IGNORECASE
)
_PROSE = re.compile(
    r"\b(?:I|I'm|I've|[Mm]y|[Aa]nyone|[Tt]hanks)\b(?![/\]])[ ,][a-z]|^\W*(?:[Tt]ip|[Hh]int|[Nn]ote|NOTE|If you)\b"
)
_PROGRESS = re.compile(
    r"(?:\b|_)(?:epochs?|steps?|iter|iteration|batch|tick|loss|acc|accuracy|episode)\W{1,5}\d|\d ?(?:it/s|s/it)\b", re.I
)
_SUCCESS = re.compile(
    r"(?:training|run|job|evaluation) (?:is |has )?(?:finished|completed?|done|succeeded)|finished training"
    r"|successfully (?:completed|finished)|(?:completed|finished|exits) successfully|train_runtime"
    r"|`Trainer.fit` stopped: `max|finish\.\.\. \(success\)|exit code:? 0\b|^\W*all done|^=* ?\d+ passed",
    re.IGNORECASE,
)


def exception_start(text: str, after_frames: bool) -> int | None:
    """Where an exception's class and message start in this line. After frames, any class name will do."""
    if after_frames and _ANY_CLASS.match(text) and not _WARNING.match(text):
        return 0
    found = _EXCEPTION.search(text, 0, 2000)
    if found is None:
        return None
    before = text[: found.start()]
    if before.strip() and (_BEFORE_NO_EXCEPTION.search(before[-200:]) or not (found["end"] or after_frames)):
        return None
    return None if before.strip() and text[found.end() :].startswith("(") else found.start()


def is_code(text: str) -> bool:
    """Source code, a comment or a dump of settings: its words are no evidence."""
    return bool(_CODE.match(text) or (_SETTING.match(text) and not _REPORT_KEY.search(text, 0, 2000)))


def is_warning(text: str) -> bool:
    return bool(_WARNING.search(text, 0, 160))


def is_dealt_with(text: str) -> bool:
    return bool(_DEALT_WITH.search(text, 0, 400))


def is_prose(text: str) -> bool:
    """A person's words around a pasted log, or a program's advice."""
    return bool(_PROSE.search(text, 0, 400))


def is_progress(text: str) -> bool:
    """A sign that training went on. The summary that wandb prints after a crash is none."""
    return bool(_PROGRESS.search(text, 0, 400)) and not text.startswith("wandb:")


def is_success(text: str) -> bool:
    return bool(_SUCCESS.search(text, 0, 400))
