"""Find out from a log which platform the job ran on, and which file failed."""

import re
from collections.abc import Iterator

from torchward.causes import Platform
from torchward.diagnosis.events import FailureEvent
from torchward.findings.patterns import lazy_compile

_PLATFORM_WORDS: dict[Platform, tuple[str, ...]] = {
    "docker": ("docker", "Docker", '"/workspace/', '"/app/'),
    "compose": ("docker compose", "docker-compose", "-1 exited with code", "_1 exited with code"),
    "kubernetes": ("kubectl", "kubelet", "KUBERNETES_", "kubepods", "[pod/", "svc.cluster.local"),
    "slurm": ("slurm", "SLURM_", "srun: ", "#SBATCH", "CANCELLED AT"),
    "lsf": ("LSF ", ".lsbatch", "TERM_MEMLIMIT", "TERM_RUNLIMIT"),
    # Not plain `sagemaker`, which is in the source lines of any traceback through transformers' Trainer.
    "sagemaker": ("/opt/ml/", "sagemaker-training", "/sagemaker/", "sagemaker-user", "AlgorithmError", "SageMaker "),
    "vertex": ("workerpool0-", "cmle-training", "Vertex AI", "/aiplatform/", "'/gcs/", "The replica master"),
    "vllm": ("/vllm/", "vLLM ", "LLM engine (v"),
    "deepspeed": ("/deepspeed/runtime/", "DeepSpeed info", "cpu_adam", "CPUAdam", ":sigkill_handler]"),
    "ray": ("ray.exceptions", "RAY_memory_"),
    "colab": ('"/content/', "'/content/", " /content/", "google.colab", "google/colab"),
    "kaggle": ("/kaggle/",),
    "notebook": ("<ipython-input", "Cell In[", "ipykernel_"),
    "windows": (
        "\\site-packages\\",
        "WinError",
        "Windows fatal exception",
        "libiomp5md.dll",
        'File "C:',
        'File "D:',
        "C:\\Users",
        "popen_spawn_win32",
        "\\c10\\",
        "Allocator: not enough memory",
    ),
    "macos": (
        '"/Users/',
        "libc++abi",
        "objc[",
        "/opt/homebrew/",
        "/Library/Frameworks/",
        "MPS backend",
        "Bus error: 10",
        "zsh: bus error",
    ),
}
_WORDS = {word: platform for platform, words in _PLATFORM_WORDS.items() for word in words}
_LINE_STARTS: dict[Platform, re.Pattern[str]] = {
    "compose": lazy_compile(r"[\w.-]{1,60}[-_]\d+ +\| "),
    "kubernetes": lazy_compile(r" *Reason: +(?:OOMKilled|Evicted|Preempt|DeadlineExceeded)"),
}

_LONGEST_PATH = 1024
_WEIGHTS = r"[^\s\"'`=(]{1,400}\.(?:pth?|ckpt|bin|safetensors|pkl)(?:\.tar)?\b"
_NAMED = lazy_compile(rf"(?:[Ll]oad|[Rr]esum|[Rr]estor|[Rr]ead|from).{{0,80}}?(?<![^\s\"'`=(])({_WEIGHTS})")
_SUFFIX = lazy_compile(r"\.(?:pt|ckpt|bin|safetensors|pkl)")
_IN_MESSAGE = lazy_compile(
    r"\] [^:]{0,120}: (?:'[^']+' -> )?'(?P<quoted>[^']+)'|Parent directory (?P<folder>.+?) does not exist"
    r"|File (?P<file>.+?) cannot be opened|image file '(?P<image>[^']+)'"
    r"|File path: (?P<shown>\S+\.(?:safetensors|sft|ckpt|pth?))"
    r"|(?:No such file or directory:|valid checkpoint at) (?P<bare>[\w./~][^\s\"']*/[^\s\"']+)"
    r"|(?:file|at path|or directory:) [\"'](?P<named>[^\"']+\.\w+)[\"']"
    r"|(?:create directory|error writing|file lock) '(?P<made>[^']+)'"
)
_IN_SOURCE = lazy_compile(r"""(?:load|load_file|save|save_file|open)\((?:[^"']*, )?(?:\w+=)?f?["']([^"']+)["']""")


def platforms_in(line: str) -> Iterator[Platform]:
    yield from (_WORDS[word] for word in filter(line.__contains__, _WORDS))
    yield from (platform for platform, start in _LINE_STARTS.items() if start.match(line))


def checkpoint_being_loaded(line: str) -> str | None:
    """Return the path in a line such as `Resuming from ckpt/last.pt`."""
    found = _NAMED.search(line, 0, _LONGEST_PATH) if _SUFFIX.search(line, 0, _LONGEST_PATH) else None
    return found[1] if found else None


def failed_path(event: FailureEvent) -> str | None:
    """Return the path in an error's message, or else in its source lines. A folder's path ends with a slash."""
    if (found := _IN_MESSAGE.search(event.text, 0, 2 * _LONGEST_PATH)) and found.lastgroup:
        path = found[found.lastgroup].replace("\\\\", "\\")
        return f"{path}/" if found.lastgroup == "folder" else path
    for frame in reversed(event.frames):
        if literal := _IN_SOURCE.search(frame.source):
            fixed, field, _ = literal[1].partition("{")
            path = fixed[: fixed.rfind("/") + 1] if field else fixed
            if "." in path or "/" in path:
                return path
    return None
