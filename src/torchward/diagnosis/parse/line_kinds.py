"""Classify a line: an exception, source code, a warning, training progress, a success message or prose."""

import re
from typing import Literal

from torchward.diagnosis.read.lines import is_warning
from torchward.findings.patterns import lazy_compile

_START = 400
"""Only this many characters of a line are used to classify it."""

_CLASS = (
    r"(?:\w+\.){0,12}\w{0,60}?(?:\w(?:Error|Interrupt)|Exception|SystemExit|BadZip[Ff]ile|BadGzipFile|StopIteration)"
    r"|(?:\w+\.){1,12}(?:[eE]rror|Empty|Timeout|RemoteTraceback|DamagedCheckpoint|gaierror|exc(?:eptions)?\.[A-Z]\w{1,60})"
)
_CLASS_HINT = lazy_compile(r"rror|Exception|Interrupt|Exit|Bad|Stop|\.[ETRD]|\.exc")
_EXCEPTION = lazy_compile(rf"(?<![\w./\\-])(?:{_CLASS})(?:\(\w+\))?(?P<end>:(?!:)|$|(?=\([\"'\d]))")
_ANY_CLASS = lazy_compile(r"(?:\w+\.)*[A-Z][a-z]+[A-Z][a-z]\w*(?:: |:?$)|(?:\w+\.)+[A-Za-z]\w*: ")
_BEFORE_NO_EXCEPTION = lazy_compile(r"(?:\b(?:except|raise|class|import|as)\b[\w ,.(]*|\w\(f?[\"'][^\"']*|^\s*#.*)$")

_CODE = lazy_compile(
    r"\s*(?:#(?![\d#]|SBATCH)|(?:raise|assert|return|def|elif|except|import) \S|(?:if|with|for|while) .*:$"
    r"|\++ (?:trap|echo|export|grep) "
    r"|[\w.]*(?:print|warn|warning|info|debug|error|exception|write)\(f?[\"']"
    r"|(?!errno)\w[\w.\[\], ]{0,80} [+|]?= \S*[(\[\"'])"
)
_SETTING = lazy_compile(
    r"\s*(?:[-{]\s?)?[\"']?(?P<key>[\w.-]{1,60})[\"']?\s?(?::\s?[\"'\[{](?!(?:WARNING|ERROR|CRITICAL)\])|=\S)"
    r"|.*\bNamespace\(|.{0,200}?\{['\"]\w+['\"]: "
)
_REPORT = lazy_compile(
    r"(?:^|[\s{\"'])(?:err|exc|fail|fatal|message|msg|reason|detail|status|state|log\b|evalue)\w*[\"']?\s?[:=]"
    r"|Errno|\wError:|OOMK|terminated by signal",
    re.IGNORECASE,
)
_SYSTEM_MESSAGE = lazy_compile(
    r"\s*(?:\[[IWEF]\d{0,4} |\[?ERROR\b|slurmstepd|srun:|wandb:|frame #|={5}|-{5}|terminate called|libc\+\+abi|```"
    r"|Exception (?:in|ignored|raised)|Process \S+:$|!!! |FAILED |.{0,80}NCCL (?:WARN|INFO)|Sender: LSF|TERM_"
    r"|(?:rm|cp|mv|ln|ls|du|df|sh|cat|tar|tee|bash|find|mkdir|chmod|touch|rsync): |\S+: line \d+: )"
)
_DEALT_WITH_HINTS = (
    "try",
    "skip",
    "ignor",
    "fall",
    "continuing",
    "recover",
    "halving",
    "caught",
    "batch",
    "us",
    "disab",
)
_DEALT_WITH = lazy_compile(
    r"retry|trying again|(?<!--)skip|(?<!--)(?<!nohup: )(?<!it or )ignor|fall(?:ing|s|) ?back|continuing|\brecover"
    r"|will try|halving|caught and"
    r"|(?<!try )(?<!consider )\b(?:reducing|lowering|decreasing|trying) (?:the )?batch.size(?: to|:)? \d"
    r"|trying port|\bus(?:e|ing) (?:the next|another|a random)"
    r"|(?<!try )(?<!consider )\busing (?:(?:the )?cpu\b|\S+ (?:\S+ )?instead\b(?! of))|will be disabled",
    re.IGNORECASE,
)
# The handlers of Hydra, ComfyUI and Stable Diffusion web UI.
_FATAL_HEADINGS = (
    "Error executing job",
    "!!! Exception during processing",
    "Error completing request",
    "*** Arguments:",
)
_CONTINUES = lazy_compile(r"[,.;-] (?:skipping|retrying|ignoring|continuing)\b[^.]{0,60}\.*$", re.IGNORECASE)
_SIGNAL_HANDLING = lazy_compile(
    r"\b(?:if|when(?:ever)?|until|in case|(?:up)?on receiving)\b[^.,;:]{0,60}?\b(?:(?-i:SIG[A-Z])|signal|code \d)"
    r"|code \d+ (?:means|indicates)|\b(?:install|regist)\w* .{0,40}handler|handler .{0,40}\b(?:install|regist)",
    re.IGNORECASE,
)
_NOTICE = lazy_compile(r"\(tasks / actors\) killed|(?i:received|caught) (?:signal )?SIG(?:USR|HUP)")
_PROSE = lazy_compile(
    r"\b(?:I|I'm|I've|[Mm]y|[Aa]nyone|[Tt]hanks)[ ,][a-z]|^\W*(?:[Tt]ip|[Hh]int|[Nn]ote|NOTE|If you)\b"
    r"|^\W*(?:If the|To (?:avoid|prevent)|In case)\b"
)
PERSONAL = lazy_compile(
    r"(?<!\S)(?:(?:I|I'm|I've|I'd|[Mm]y|[Aa]ny(?:one|body)|[Ss]ome(?:one|body))[ ,][a-z]|[Tt]hank(?:s\b| you)"
    r"|[Aa]ny (?:idea|help|suggestion|advice|clue|thought|hint|pointer)|[Pp]lease (?:help|advise)"
    r"|(?:How|What|Why) (?:to|do|does|can|could|should|is|am|causes)\b[^.?]{0,200}\?)"
)
_PROGRESS = lazy_compile(
    r"(?:\b|_)(?:epochs?|steps?|iter|iteration|batch|tick|loss|acc|accuracy|episode)[ :=#'\"\[\](|]{1,5}\d"
    r"|\d ?(?:it/s|s/it)\b",
    re.IGNORECASE,
)
_SUCCESS_HINTS = ("training", "success", "train_r", "trainer.", "exit code", "all done", "passed", "completed")
_SUCCESS = lazy_compile(
    r"training (?:is |has )?(?:finished|completed?|done|succeeded)|(?:finished|done) training"
    r"|successfully (?:completed|finished)|(?:completed|finished|exits) successfully|train_runtime"
    r"|`Trainer.fit` stopped: `max|finish\.\.\. \(success\)|exit code:? 0\b|^\W*all done|^=* ?\d+ passed"
    r"|\d epochs completed in",
    re.IGNORECASE,
)


def exception_start(text: str, after_frames: bool) -> int | None:
    """Return where an exception's class name starts in this line. Directly after frames, any class name counts."""
    if after_frames and _ANY_CLASS.match(text, 0, _START) and not is_warning(text.partition(":")[0]):
        return 0
    found = _EXCEPTION.search(text, 0, 5 * _START) if _CLASS_HINT.search(text, 0, 5 * _START) else None
    if found is None:
        return None
    if before := text[: found.start()].strip():
        called = text[found.end() :].startswith("(")
        is_named = found["end"] or after_frames or before.endswith(":")
        if called or not is_named or _BEFORE_NO_EXCEPTION.search(before[-200:]):
            return None
    return found.start()


def is_code(text: str) -> bool:
    """Return whether a line is source code, a comment or a dump of settings. Its words are then not evidence."""
    if _CODE.match(text, 0, _START):
        return True
    if not (setting := _SETTING.match(text, 0, _START)):
        return False
    return not (setting["key"] or "").lower().endswith("error") and not _REPORT.search(text, 0, 5 * _START)


def is_system_message(text: str) -> bool:
    """Return whether a line starts like a message from a shell, a scheduler or a native library."""
    return bool(_SYSTEM_MESSAGE.match(text))


def starts_new_entry(text: str) -> bool:
    """Return whether a line starts a new log entry, rather than continuing an exception's message."""
    return is_system_message(text) or is_progress(text) or is_success(text) or is_warning(text) or is_prose(text)


def is_prose(text: str) -> bool:
    """Return whether a line is a person's text around a pasted log, or a program's advice."""
    return bool(_PROSE.search(text, 0, _START))


def is_personal(text: str) -> bool:
    """Return whether a person wrote this, as in "any idea why my job fails?"."""
    return bool(PERSONAL.search(text, 0, 400))


def describes_signal_handling(text: str) -> bool:
    """Return whether a line says what the program would do on a signal, not that a signal arrived."""
    return bool(_SIGNAL_HANDLING.search(text, 0, _START)) and not re.search("(?i)error|fail|fatal|died", text[:_START])


def is_survivable_notice(text: str) -> bool:
    """Return whether a line reports a kill or a signal that need not end the job. Ray retries killed tasks."""
    return bool(_NOTICE.search(text, 0, _START))


def is_minor(text: str) -> bool:
    return is_warning(text) or is_prose(text) or _search(_DEALT_WITH, _DEALT_WITH_HINTS, text)


def says_it_continues(text: str) -> bool:
    """Return whether a handler printed this error and added that it skips or retries."""
    return bool(_CONTINUES.search(text, max(0, len(text) - _START)))


def quotes_an_exception(text: str, before: str) -> bool:
    """Return whether a line is an exception's message, which a handler printed without its class."""
    return "Exception Message:" in text or "An error occurred: " in text or "Error occurred when executing" in before


def is_relayed(raw: str) -> bool:
    """Return whether the level of a traceback's last line says nothing of it.

    TorchServe, Airflow and others log each line of a child's output as INFO. A logger marks only the first line.
    """
    prefix = raw[:120].partition("Error")[0]
    return "INFO" in prefix or "-stderr " in prefix


def is_unstarted_bar(text: str) -> bool:
    return text.lstrip().startswith("0%|") and " 0/" in text


def announced_impact(line: str) -> Literal["fatal", "minor"] | None:
    """Return the impact of a traceback, if the line before it gives it away."""
    if any(map(line.__contains__, _FATAL_HEADINGS)):
        return "fatal"
    if "Exception ignored" in line or "Logging error" in line:
        return "minor"
    return (
        "minor"
        if _search(_DEALT_WITH, _DEALT_WITH_HINTS, line) and re.search("(?i)fail|error|not", line[:_START])
        else None
    )


def is_progress(text: str) -> bool:
    """Return whether a line shows training progress. The summary that wandb prints after a crash does not."""
    return bool(_PROGRESS.search(text, 0, _START)) and not text.startswith(("wandb:", "slurmstepd", "srun:"))


def is_success(text: str) -> bool:
    return _search(_SUCCESS, _SUCCESS_HINTS, text)


def _search(pattern: re.Pattern[str], hints: tuple[str, ...], text: str) -> bool:
    """Each match has one of the `hints`. Most lines have none, and most logs then never compile the pattern."""
    return any(map(text[:_START].lower().__contains__, hints)) and bool(pattern.search(text, 0, _START))
