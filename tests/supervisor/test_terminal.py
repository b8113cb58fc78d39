"""`run` at a terminal: a pty that is the job's controlling one, as in a login shell."""

import fcntl
import os
import struct
import subprocess
import termios
from contextlib import suppress

from tests.supervisor.jobs import default_signals


def converse(command, folder, *dialogue):
    """Wait for each prompt and type its answer. Returns the exit code, and all that appeared."""
    terminal, tty = os.openpty()
    fcntl.ioctl(tty, termios.TIOCSWINSZ, struct.pack("4H", 30, 97, 0, 0))

    def log_in():
        default_signals()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    streams = dict.fromkeys(["stdin", "stdout", "stderr"], tty)
    process = subprocess.Popen(command, cwd=folder, start_new_session=True, preexec_fn=log_in, **streams)
    os.close(tty)
    screen, position = b"", 0
    for prompt, answer in dialogue:
        while prompt not in screen[position:]:
            screen += os.read(terminal, 4096)
        position = len(screen)
        os.write(terminal, answer)
    with suppress(OSError):
        while data := os.read(terminal, 4096):
            screen += data
    os.close(terminal)
    return process.wait(), screen


def test_standard_error_is_a_terminal_of_the_same_size_and_bytes(jobs):
    job = jobs.script(r"print(os.isatty(2), *os.get_terminal_size(2), '\r\x1b[1m\tbar', file=sys.stderr)")
    code, screen = converse(jobs.command(job), jobs.folder)
    assert (code, screen) == converse(job, jobs.folder)
    assert screen.startswith(b"True 97 30")


def test_input_and_pdb_work(jobs):
    job = "name = input('name? ')\nbreakpoint()\nprint('hello', name)"
    dialogue = (b"name? ", b"Ada\n"), (b"(Pdb) ", b"p name * 2\n"), (b"(Pdb) ", b"c\n")
    code, screen = converse(jobs.command(job), jobs.folder, *dialogue)
    assert (code, b"'AdaAda'" in screen, b"hello Ada" in screen) == (0, True, True)


def test_ctrl_c_arrives_once_and_the_job_may_go_on(jobs):
    job = """
        try:
            print("training", flush=True)
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(2)
            print("cleaned up")
    """
    code, screen = converse(jobs.command(job), jobs.folder, (b"training\r\n", b"\x03"))
    assert (code, screen) == (0, b"training\r\n^Ccleaned up\r\n")
