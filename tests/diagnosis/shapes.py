"""The ways in which a log's text is changed on its way to us. Each takes text and returns bytes."""

import html
import itertools
import json
import re
import textwrap

PROGRESS = "".join(f"epoch 0 step {step} loss {1 / (step + 1):.4f}\n" for step in range(1500))
EPILOGUE = "".join(f"{'node1:411:502 [0] NCCL INFO comm 0x55 destroyed; ' * 6}{n}\n" for n in range(1000))


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.split("\n")).encode()


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def hard_wrapped(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


def word_wrapped(width):
    return each_line(lambda line: textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False))


def coloured(line):
    return re.sub(r"(\w*Error|File|line \d+|Traceback)", "\x1b[1;31m\\1\x1b[0m", line)


def interleaved(text):
    if "[rank" in text:
        return text.encode()
    lines = text.split("\n")
    pairs = itertools.zip_longest(lines, ["", "", *lines])
    return "".join(f"[rank0]: {first or ''}\n[rank1]: {second}\n" for first, second in pairs).encode()


def in_prose(text):
    before = "Hi all, my training dies and I can't see why. I don't think I'm out of memory.\n\n```\n"
    return f"{before}{text}\n```\n\nAny ideas? Thanks in advance!\n".encode()


SHAPES = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "stray-bytes": lambda text: b"\xff\x00\x93\n" + text.encode() + b"\n\x00\xfe\x81",
    "coloured": each_line(coloured),
    "rank": prefixed("[rank3]: "),
    "tee": prefixed("[default0]:"),
    "srun": prefixed(" 12: "),
    "ray": prefixed("\x1b[36m(RayTrainWorker pid=4121, ip=10.0.0.7)\x1b[0m "),
    "timestamp": prefixed("2025-03-01T12:00:00.1234567Z "),
    "logger": prefixed("2025-03-01 12:00:00,123 - trainer - ERROR - "),
    "syslog": prefixed("Mar  1 12:00:00 node7 python[4121]: "),
    "compose": prefixed("trainer-1  | "),
    "unknown-prefix": prefixed("WORKER OUTPUT => "),
    "pytest": prefixed("E   "),
    "quoted": prefixed("> "),
    "indented": prefixed("    "),
    "unindented": each_line(str.lstrip),
    "double-spaced": each_line(lambda line: f"{line}\n"),
    "interleaved": interleaved,
    "hard-wrapped-80": hard_wrapped(80),
    "hard-wrapped-57": hard_wrapped(57),
    "word-wrapped": word_wrapped(72),
    "flattened": lambda text: " ".join(text.split()).encode(),
    "json-string": lambda text: json.dumps({"level": "error", "message": text}).encode(),
    "json-lines": each_line(lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"})),
    "repr": lambda text: f"job failed: {text!r}".encode(),
    "html": lambda text: html.escape(text).encode(),
    "curly-quotes": lambda text: re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", text).replace("'", "\u2019").encode(),
    "after-a-bar": lambda text: f"\r 45%|\u2588\u2588\u2588\u258c    | 45/100 [00:09<00:11,  4.9it/s]{text}".encode(),
    "in-prose": in_prose,
    "after-training": lambda text: (PROGRESS + text).encode(),
    "before-an-epilogue": lambda text: f"{text}\n{EPILOGUE}".encode(),
}
