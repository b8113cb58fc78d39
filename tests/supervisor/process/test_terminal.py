"""`run` at a terminal: a pty that is the job's controlling one, as in a login shell."""

import fcntl
import os
import struct
import subprocess
import termios
from contextlib import suppress

from tests.supervisor.jobs import default_signals, has_noted, wait_until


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
        wait_until(lambda: has_noted(folder, "attempt-started"))  # A quick job is ready before `run` is.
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


def test_ctrl_c_ends_a_shells_loop_of_jobs(jobs):
    job = "print('training', flush=True); time.sleep(600)"
    _, screen = converse(
        ["bash", "-c", '"$@"; echo the next job', "bash", *jobs.command(job)], jobs.folder, (b"training\r\n", b"\x03")
    )
    assert b"the next job" not in screen
    assert jobs.report["exit_code"] == 130


def test_ctrl_z_suspends_the_job_and_fg_continues_it(jobs):
    job = "print('training', flush=True); print('hello', input())"
    shell = ["bash", "-mc", '"$@"; echo suspended $?; read; fg', "bash", *jobs.command(job)]
    code, screen = converse(shell, jobs.folder, (b"training\r\n", b"\x1a"), (b"suspended 148", b"\nAda\n"))
    assert (code, screen.splitlines()[-1]) == (0, b"hello Ada")
    assert jobs.report["findings"] == []


def test_background_job_that_reads_the_terminal_is_suspended_until_fg(jobs):
    shell = ["bash", "-mc", '"$@" & wait $!; echo suspended $?; fg', "bash", *jobs.command("print('hello', input())")]
    code, screen = converse(shell, jobs.folder, (b"suspended 149", b"Ada\n"))
    assert (code, screen.splitlines()[-1]) == (0, b"hello Ada")


def test_standard_output_is_the_real_terminal(jobs):
    job = "print(os.ttyname(1) == os.ttyname(0), os.tcgetpgrp(1) == os.getpgrp())"
    assert converse(jobs.command(job), jobs.folder) == (0, b"True True\r\n")


def test_pager_gets_its_keys_and_the_job_the_next_line(jobs):
    job = """
        import tty, termios
        pager = os.open(os.ttyname(2), os.O_RDONLY)
        mode = termios.tcgetattr(pager)
        tty.setcbreak(pager)
        print("more?", flush=True)
        key = os.read(pager, 9)
        termios.tcsetattr(pager, termios.TCSANOW, mode)
        print(key, input("name? "))
    """
    code, screen = converse(jobs.command(job), jobs.folder, (b"more?", b"q\n"), (b"name? ", b"Ada\n"))
    assert (code, screen.splitlines()[-1]) == (0, b"b'q' Ada")


def test_size_follows_a_terminal_that_was_resized_without_a_signal_to_run(jobs):
    job = """
        import fcntl, struct, termios
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        os.setpgid(0, 0)
        os.tcsetpgrp(1, os.getpid())
        fcntl.ioctl(1, termios.TIOCSWINSZ, struct.pack("4H", 30, 61, 0, 0))
        while os.get_terminal_size(2).columns != 61:
            time.sleep(0.05)
    """
    assert converse(jobs.command(job), jobs.folder) == (0, b"")
