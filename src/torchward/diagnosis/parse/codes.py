"""Find the error numbers and signals in a message, in any of their spellings."""

import re
from collections.abc import Iterator

from torchward.causes.signs import IN_WORKER, Fact, errno, signal, winerror
from torchward.diagnosis.phrases import normalize
from torchward.findings.patterns import lazy_compile

# Linux's numbers. The text is matched too, because macOS uses other numbers and many messages give none.
_ERRNO_WORDS = {
    1: "Operation not permitted",
    2: "No such file or directory",
    5: "Input/output error",
    11: "Resource temporarily unavailable",
    12: "Cannot allocate memory|无法分配内存",
    13: "Permission denied|权限不够",
    16: "Device or resource busy",
    17: "File exists",
    19: "No such device",
    20: "Not a directory",
    22: "] Invalid argument",
    24: "Too many open files|打开的文件过多",
    26: "Text file busy",
    27: ": File too large|] File too large|with File too large",
    28: "No space left on device|设备上没有空间|kein Speicherplatz mehr|Aucun espace disponible sur le",
    30: "Read-only file system",
    32: "Broken pipe",
    37: "No locks available",
    38: "Function not implemented",
    95: "Operation not supported",
    97: "Address family not supported",
    98: "Address already in use",
    99: "Cannot assign requested address",
    101: "Network is unreachable",
    103: "Software caused connection abort",
    104: "Connection reset by peer",
    107: "Transport endpoint is not connected",
    108: "Cannot send after transport endpoint shutdown",
    110: "Connection timed out",
    111: "Connection refused",
    112: "Host is down",
    113: "No route to host",
    116: "Stale file handle|Stale NFS file handle",
    117: "Structure needs cleaning",
    121: "Remote I/O error",
    122: "Disk quota exceeded|Disc quota exceeded|超出磁盘限额",
}
_WINERROR_WORDS = {
    5: "Access is denied",
    32: "because it is being used by another process",
    126: "specified module could not be found|找不到指定的模块",
    127: "specified procedure could not be found|找不到指定的程序",
    112: "not enough space on the disk|磁盘空间不足|Недостаточно места на диске|ディスクに十分な空き領域がありません",
    1224: "file with a user-mapped section open",
    1455: "paging file is too small|页面文件太小|分頁檔太小|ページング ファイルが小さすぎ|페이징 파일이 너무 작"
    "|Auslagerungsdatei ist zu klein|Файл подкачки слишком мал|fichier de pagination est insuffisant"
    "|archivo de paginación es demasiado pequeño|arquivo de paginação é muito pequeno|file di paging è troppo piccolo",
    10048: "Only one usage of each socket address",
}
_WORDS = [
    (normalize(words), fact(number))
    for fact, table in ((errno, _ERRNO_WORDS), (winerror, _WINERROR_WORDS))
    for number, phrases in table.items()
    for words in phrases.split("|")
]
_LAST_ERRNO = 133
_NUMBER = lazy_compile(
    r"errno[:=]?(?P<posix>\d{1,5})|(?:os|io|permission)error\((?P<called>\d{1,3}),|</torch_[^()]{0,160}\((?P<shm>\d\d?)\)"
    r"|(?:winerror|windowserror:\[error)(?P<windows>\d{1,5})|errorcode:?<?(?P<code>1\d{3})(?!\d)"
    r"|(?:\(oserror|os\{code:)(?P<rust>\d{1,5})"
)
# Rust prints an errno and a Windows error code in the same way, and these numbers have a meaning in both.
_ALSO_WINDOWS = frozenset({3, 5, 8, 19, 23, 32, 33, 39, 112})

_SIGNALS = {
    1: ("HUP", "Hangup"),
    2: ("INT", "Interrupt"),
    4: ("ILL", "Illegal instruction", "illegal hardware instruction"),
    5: ("TRAP", "Trace/breakpoint trap", "Trace/BPT trap"),
    6: ("ABRT", "Aborted", "Abort trap"),
    7: ("BUS", "Bus error"),
    8: ("FPE", "Floating point exception"),
    9: ("KILL", "Killed"),
    10: ("USR1", "User defined signal 1"),
    11: ("SEGV", "Segmentation fault"),
    12: ("USR2", "User defined signal 2"),
    15: ("TERM", "Terminated"),
    24: ("XCPU", "CPU time limit exceeded"),
    25: ("XFSZ", "File size limit exceeded"),
}
# glibc's translations, which shells print. Those that are also everyday words, such as "cancelled", are left out.
_TRANSLATED = {
    "ILL": "非法指令|Instruction non permise|Ungültiger Maschinenbefehl|Instrucción ilegal|Istruzione non consentita"
    "|Instrução ilegal|Недопустимая инструкция|명령어가 잘못됨|無效指令|Błędna instrukcja",
    "ABRT": "已放弃|Аварийный останов",
    "BUS": "总线错误|Bus-Zugriffsfehler|Erreur du bus|Error del bus|Errore di bus|Ошибка шины|バスエラー|버스 오류",
    "KILL": "已杀死|Getötet|Processus arrêté|強制終了|죽었음|Убито|Terminado (killed)|Ucciso|Unicestwiony",
    "SEGV": "段错误|Speicherzugriffsfehler|Erreur de segmentation|Violación de segmento|Errore di segmentazione"
    "|Falha de segmentação|Ошибка сегментирования|세그멘테이션 오류|程式記憶體區段錯誤|Naruszenie ochrony pamięci",
    "TERM": "已终止",
}
_IN_ENGLISH = {
    translation: text
    for name, text, *_ in _SIGNALS.values()
    for translation in _TRANSLATED.get(name, text).split("|")
    if translation != text
}
_SIGNAL_NAMED = {
    normalize(spelling): signal(name)
    for number, (name, *texts) in _SIGNALS.items()
    for spelling in (str(number), f"-{number}", str(128 + number), f"SIG{name}", *texts)
    if spelling != "-1"  # That is usually a program's own exit(-1), not SIGHUP.
} | {"247": signal("KILL")}
_NAMES = "|".join(re.escape(name) for name in _SIGNAL_NAMED if not name[-1].isdigit() or name[0].isalpha())
_SHORT_NAMES = "|".join(name for name in _SIGNAL_NAMED if name.startswith("sig"))
_DEATH = lazy_compile(
    rf"(?:(?:killed|terminated|exited|died|stopped)(?:by|with|on|from|dueto)|got|received|caught|handling)(?:a|the)?"
    rf"signal[:(]?(?:number)?({_NAMES}|\d\d?(?!\d))"
    rf"|(?:diedwith<|received|caught|killedby|terminatedby|bypassing|exitingon|wassent|workersare\{{)(?:signals\.|a)?({_SHORT_NAMES})"
    rf"|received(\d\d?)deathsignal|signal(\d\d?)\(sig\w+\)received|fatalpythonerror:({_NAMES})|signal:(killed)"
    r"|(?:exit(?:ed)?|return(?:ed)?|terminated|failed|wassent)(?:with)?(?:code|status)[:=(]?(-\d\d?|1[2-5]\d|247)(?!\d)"
    r"|exited\((1[2-5]\d)\)|make:\*{3}\[.{0,200}?\]error(1[2-5]\d)|fatalerror:(killed)signal"
    r"|code=(?:killed|dumped),status=(\d\d?)/"
)
# Windows has no such signals, but exit codes: for an access violation, a stack overflow, a damaged heap, and so on.
_WINDOWS_DEATHS = {
    spelling: signal(name)
    for code, name in {0x5: "SEGV", 0xFD: "SEGV", 0x374: "SEGV", 0x409: "ABRT", 0x1D: "ILL"}.items()
    for spelling in (hex(0xC0000000 + code), str(0xC0000000 + code), str(code - 0x40000000))
}
_DEATH_HINTS = ("sig", "exit", "code", "status", "fatalpython", "make:")
_SHELL_WORDS = [text for _, *texts in _SIGNALS.values() for text in texts if text != "Interrupt"]
_TEXTS = "|".join(map(re.escape, _SHELL_WORDS))
_LONGEST_REPORT = 2000
_SHELL_HINT = lazy_compile(r"zsh: |\] +\d")
_SHELL_REPORT = lazy_compile(
    rf"(?:^\W{{0,8}}|\d: +\d+ |\]\+? *|: tasks? [\d,-]+: |[\d.%|](?=Killed|Bus e)|(?<=[\d.]) +(?=Killed$))({_TEXTS})"
    r"(?:: \d+| ?\([^()]{4,32}\))?(?:'?$|\s{2}|\s(?:python|nohup|torchrun|CUDA_|\S*[/$]))"
    rf"|(?:\bzsh: |\] +\d+ )((?i:{_TEXTS}))\b"
)


_STEMS = (
    "errno",
    "winerror",
    "serror",
    "error(",
    "errorcode",
    "{code",
    "</torch_",
    "signal",
    "fatalpython",
    "exception",
    "exit",
    "returncode",
    "returnedcode",
    "withcode",
    "withstatus",
    "sentcode",
    "make:***",
)
SIGNAL_FACTS = frozenset(_SIGNAL_NAMED.values())
KEYWORDS = (*(words for words, _ in _WORDS), *_SHORT_NAMES.split("|"), *_STEMS)
"""`facts_in` finds nothing in normalized text that contains none of these."""


def facts_in(words: str, limit: int) -> Iterator[Fact]:
    """Yield the errnos and signals that start before `limit` in normalized text."""
    spelled = {fact for phrase, fact in _WORDS if phrase in words and words.find(phrase) < limit}
    yield from spelled
    for found in _NUMBER.finditer(words):
        if found.start() < limit and found.lastgroup:
            number = int(found[found.lastgroup])
            in_doubt = found.lastgroup == "rust" and number in _ALSO_WINDOWS and errno(number) not in spelled
            on_windows = in_doubt or number > _LAST_ERRNO or found.lastgroup == "windows"
            yield winerror(number) if on_windows else errno(number)
    for translation, text in _IN_ENGLISH.items() if "signal:" in words else ():
        if 0 <= words.find(f"signal:{normalize(translation)}") < limit:
            yield _SIGNAL_NAMED[normalize(text)]
    for found in _DEATH.finditer(words) if any(hint in words for hint in _DEATH_HINTS) else ():
        if found.start() < limit and (death := _SIGNAL_NAMED.get(found[found.lastindex or 0])):
            yield death
    if "code" in words or "status" in words or "exception" in words or "winerror" in words:
        yield from (death for spelling, death in _WINDOWS_DEATHS.items() if 0 <= words.find(spelling) < limit)
    if "dataloaderworker" in words:
        yield IN_WORKER


def errno_offset(words: str) -> int:
    """Return where the first description of an errno starts in normalized text, or 0 if there is none."""
    return min((words.find(phrase) for phrase, _ in _WORDS if phrase in words), default=0)


def signal_in_shell_report(line: str) -> Fact | None:
    """Return the signal in a line such as `run.sh: line 5: 12989 Killed  python train.py`."""
    line = line[:_LONGEST_REPORT]
    for translation in filter(line.__contains__, _IN_ENGLISH):
        line = line.replace(translation, _IN_ENGLISH[translation])
    found = (
        _SHELL_REPORT.search(line) if any(map(line.__contains__, _SHELL_WORDS)) or _SHELL_HINT.search(line) else None
    )
    return _SIGNAL_NAMED.get(normalize(found[1] or found[2])) if found else None
