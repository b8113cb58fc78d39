"""A job behaves under `run` as it does without."""

import os
import signal
import subprocess
import sys

import pytest

from tests.supervisor.jobs import alive, finish, wait_until
from tests.support.processes import run, torchward


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('no data')", "raise ValueError('a bug')"])
def test_output_and_exit_code_are_the_jobs_own(jobs, ending):
    job = jobs.script(f"""
        sys.stdout.buffer.write(sys.stdin.buffer.read() + b"\\xff" + repr(sys.argv[1:]).encode())
        sys.stderr.buffer.write(b"\\x1b[31m\\r\\xfe" + b"x" * 300_000 + b"\\n")
        sys.stderr.flush()
        {ending}
    """)
    job += ["--help", "--restarts", "--", ""]
    plain = run(*job, cwd=jobs.folder, input=b"typed", text=False)
    guarded = jobs.run(job, input=b"typed", text=False)
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    assert (jobs.report["exit_code"], jobs.report["findings"]) == (plain.returncode, [])


def test_inherited_descriptor_reaches_the_job(jobs):
    source, end = os.pipe()
    os.write(end, b"through")
    result = jobs.run(f"print(os.read({source}, 99).decode())", pass_fds=[source])
    os.close(source), os.close(end)
    assert result.stdout == "through\n"


def test_ignored_signal_stays_ignored(jobs):
    ignore = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)  # noqa: E731
    result = jobs.run(
        "os.kill(os.getppid(), signal.SIGHUP); print(signal.getsignal(signal.SIGHUP).name)", preexec_fn=ignore
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "SIG_IGN\n", "")


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "2>&1 >/dev/null | true"])
def test_job_goes_on_when_standard_error_cannot_be_written(jobs, redirection):
    command = jobs.command("os.write(2, b'x' * 60_000); sys.stderr.write('x' * 999_999); open('done', 'w')")
    run("sh", "-c", f'"$@" {redirection}', "sh", *command, cwd=jobs.folder)
    assert (jobs.folder / "done").exists()
    assert jobs.report["exit_code"] == 0


def test_daemon_of_a_working_job_is_not_waited_for_and_lives_on(jobs):
    daemon = "while [ ! -e go ]; do sleep 0.1; done; echo still here >&2"
    process = jobs.start(f"print(subprocess.Popen({daemon!r}, shell=True, stdout=subprocess.DEVNULL).pid)")
    assert process.wait(120) == 0
    assert alive(process.ready)
    (jobs.folder / "go").touch()
    assert finish(process).stderr == "still here\n"


def test_job_does_not_outlive_a_killed_run(jobs):
    process = jobs.start("print(os.getpid(), flush=True); time.sleep(600)")
    process.kill()
    wait_until(lambda: not alive(process.ready))
    assert process.wait() == -signal.SIGKILL


def test_record_that_cannot_be_written_does_not_stop_the_job():
    result = torchward("run", "--record", "/proc/no/such", "--", sys.executable, "-c", "print('ran')")
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert result.stderr.startswith("torchward: left off the record")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "broken",
    [
        "process.attempt.Attempt._read_events",
        "process.output.JobLog.add",
        "process.output.JobLog._parse",
        "run._Run._explain",
    ],
)
def test_bug_in_run_changes_nothing_of_the_job(jobs, broken):
    job = jobs.script("time.sleep(0.5); print('out'); print('err', file=sys.stderr); sys.exit(7)")
    code = f"import torchward.supervisor.run, torchward.cli; torchward.supervisor.{broken} = None; torchward.cli.main()"
    result = run(sys.executable, "-c", code, "run", "--", *job, cwd=jobs.folder)
    assert (result.returncode, result.stdout) == (7, "out\n")
    assert "err" in result.stderr.splitlines()
    assert result.stderr.count("torchward: left off") == 1


def test_script_without_a_first_line_is_run_by_the_shell(jobs):
    (jobs.folder / "job").write_text("echo ran $1\n")
    (jobs.folder / "job").chmod(0o755)
    assert jobs.run(["./job", "well"]).stdout == "ran well\n"


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--", "no-such-command"], 127, "no-such-command: command not found"),
        (["--", ""], 127, "command not found"),
        (["--", "./plain.py"], 126, "Permission denied (to run a script: torchward run -- python ./plain.py)"),
        (["--", "./windows.sh"], 126, "the interpreter on its first line was not found"),
        (["--", "./binary"], 126, "Exec format error"),
        (["--", "/"], 126, "Is a directory"),
        ([], 125, "no command to run"),
        (["--no-such", "--", "true"], 125, "--no-such"),
        (["--restarts", "-1", "--", "true"], 125, "--restarts"),
        (["--grace", "soon", "--", "true"], 125, "such as 90s"),
        (["--without", "all", "--", "true"], 125, "'saves'"),
        (["--checkpoint-dir", "plain.py", "--", "true"], 125, "plain.py is not a folder"),
        (["--spill-dir", "memory://spill", "--", "true"], 125, "is a URL"),
        (["--record", "memory://record", "--", "true"], 125, "is a URL"),
    ],
)
def test_job_that_cannot_start_gets_one_line(tmp_path, arguments, code, words):
    (tmp_path / "plain.py").touch()
    for name, data in (("windows.sh", b"#!/bin/sh\r\n"), ("binary", bytes(64))):
        (tmp_path / name).write_bytes(data)
        (tmp_path / name).chmod(0o755)
    result = torchward("run", *arguments, cwd=tmp_path)
    assert result.returncode == code
    assert words in result.stderr
    assert result.stderr.count("\n") == 1


def test_options_are_read_from_the_environment(tmp_path):
    settings = {"TORCHWARD_RECORD": tmp_path / "there", "TORCHWARD_WITHOUT": "shm,stacks", "TORCHWARD_GRACE": "1m"}
    result = torchward("run", "sh", "-c", "echo $TORCHWARD_WITHOUT", env=settings)
    assert result.stdout == "shm stacks\n"
    assert (tmp_path / "there" / "report.json").exists()
    assert torchward("run", "true", env={"TORCHWARD_RESTARTS": "many"}).returncode == 125


def test_interpreter_that_skips_the_guard_is_named():
    result = subprocess.run(
        [sys.executable, "-m", "torchward", "run", sys.executable, "-I", "-c", "1"], capture_output=True
    )
    assert result.returncode == 0
    assert b"not protected" in result.stderr
