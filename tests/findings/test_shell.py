import random
import subprocess

import pytest

from torchward.findings.shell import command_line, quote, shell_path


def test_a_posix_shell_gets_back_every_word():
    rng = random.Random(0)
    words = ["".join(rng.choices("a -'\"$`\\;*~!#\n(é", k=rng.randrange(8))) for _ in range(300)]
    words = [word for word in words if not word.endswith("***")]
    line = command_line(["printf", r"%s\0", *words], windows=False)
    assert subprocess.check_output(["sh", "-c", line]).decode().split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (r"C:\runs\last.pt", r"C:\runs\last.pt"),
        ("--resume", "--resume"),
        (r"C:\My runs\it's.pt", r'''"C:\My runs\it's.pt"'''),
        ("a,b;c&d", '"a,b;c&d"'),
        ("$(calc)'s", "'$(calc)''s'"),
        ("%PATH%", "'%PATH%'"),
        ("", '""'),
    ],
)
def test_windows_words_are_quoted_for_both_shells_where_one_form_serves(word, expected):
    assert quote(word, windows=True) == expected


def test_powershell_needs_an_ampersand_to_run_a_quoted_program():
    assert command_line([r"C:\Program Files\python.exe", "a.py"], windows=True).startswith('& "C:')


def test_a_path_is_never_read_as_an_option():
    assert shell_path("-rf", windows=False) == "./-rf"


def test_a_mask_is_quoted_so_that_the_shell_does_not_replace_it_with_file_names():
    assert command_line(["x", "--key=***", "***", "$(a) ***"], windows=False) == "x '--key=***' '***' '$(a) ***'"
