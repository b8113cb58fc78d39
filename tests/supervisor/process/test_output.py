"""The job's standard output and error: their order and bytes, a full disk under them, and `run`'s own death."""

import random
import re
import signal

import psutil
import pytest

from tests.supervisor.jobs import finish, has_noted, wait_until
from tests.support.processes import run
from torchward.record.reading.reader import find_journal, read_run
from torchward.supervisor.process.relay_process import BUFFER_BYTES

ALTERNATES = "for n in range(3000): os.write(1 + n % 2, b'%d\\n' % n)"
LINES = "".join(f"{n}\n" for n in range(3000))

AWAITS_GO = """
while not os.path.exists("go"):
    time.sleep(0.05)
"""


@pytest.fixture
def disk(jobs, mounts):
    return mounts.tmpfs(jobs.folder / "disk", "size=256k")


def recorded(jobs):
    return read_run(find_journal(str(jobs.folder / "record")))


@pytest.mark.parametrize("redirection", ["> log 2>&1", "2>&1 | cat > log", ">> log 2>> log"])
def test_the_two_streams_keep_their_order(jobs, redirection):
    assert jobs.shell(f'"$@" {redirection}', ALTERNATES).returncode == 0
    assert (jobs.folder / "log").read_text() == LINES


@pytest.mark.parametrize(("redirection", "kept"), [("> log", ""), (">> log", "old\n"), ("> log 2>&1", "")])
def test_offset_is_shared_with_the_parent_shell(jobs, redirection, kept):
    jobs.shell(f'echo old > log; {{ echo before; "$@"; echo after; }} {redirection}', "print('job' * 100_000)")
    assert (jobs.folder / "log").read_text() == f"{kept}before\n{'job' * 100_000}\nafter\n"


def test_without_output_the_job_writes_to_the_file_itself(jobs):
    jobs.shell('"$@" > log 2>&1', "print(os.path.samestat(os.fstat(1), os.stat('log')))", "--without", "output")
    assert (jobs.folder / "log").read_text() == "True\n"


def test_binary_output_is_exact(jobs):
    job = "import random; sys.stdout.buffer.write(random.Random(1).randbytes(5_000_000)); os.write(2, b'\\r\\n\\0')"
    assert jobs.shell('"$@" > out 2> err', job).returncode == 0
    assert (jobs.folder / "out").read_bytes() == random.Random(1).randbytes(5_000_000)
    assert (jobs.folder / "err").read_bytes() == b"\r\n\0"


@pytest.mark.parametrize(("redirection", "python"), [("> log", []), ("> log 2>&1", ["-u"]), (">> log", [])])
def test_python_job_can_sync_seek_and_truncate_its_output_file(jobs, redirection, python):
    executable, script = jobs.script("""
        import pickle, zipfile
        assert pickle.loads(pickle.dumps(os.fsync)) is os.fsync
        print("x" * 2_000_000, flush=True)
        os.fsync(sys.stdout.fileno())
        os.fdatasync(sys.stdout)
        print(sys.stdout.tell(), os.path.getsize("log"), os.lseek(1, 0, os.SEEK_CUR), flush=True)
        with zipfile.ZipFile(sys.stdout.buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo("data"), bytes(range(256)) * 999)
        sys.stdout.buffer.seek(5)
        sys.stdout.buffer.write(b"header")
        sys.stdout.buffer.truncate(sys.stdout.buffer.seek(-3, os.SEEK_END))
    """)
    job, line = [executable, *python, script], f'rm -f log; {{ "$@"; echo status $?; }} {redirection}'
    run("bash", "-c", line, "bash", *job, cwd=jobs.folder)
    expected = (jobs.folder / "log").read_bytes()
    jobs.shell(line, job)
    assert expected.endswith(b"status 0\n")
    assert (jobs.folder / "log").read_bytes() == expected


@pytest.mark.parametrize("redirection", ["", "2>&1"])
def test_job_gets_sigpipe_when_head_has_read_enough(jobs, redirection):
    result = jobs.shell(f'"$@" {redirection} | head -n 2; echo ${{PIPESTATUS[0]}}', ["yes"])
    assert (result.stdout, result.stderr) == ("y\ny\n141\n", "")


def test_process_that_the_job_left_running_can_write_after_run_has_exited(jobs):
    late = "(while [ ! -e go ]; do sleep 0.05; done; echo late; echo later >&2) &"
    assert jobs.shell('"$@" > out 2> err', ["sh", "-c", late]).returncode == 0
    (jobs.folder / "go").touch()
    wait_until(lambda: ((jobs.folder / "out").read_text(), (jobs.folder / "err").read_text()) == ("late\n", "later\n"))


@pytest.mark.parametrize("redirection", ["> out 2> err", "> err 2>&1"])
def test_job_can_print_and_save_after_run_was_killed(jobs, redirection):
    job = """
        def save(*_):
            print("out" * 999_999, flush=True)
            print("err" * 999_999, file=sys.stderr)
            print("saved", file=sys.stderr)
            sys.exit()

        signal.signal(signal.SIGTERM, save)
        while not any("attempt-started" in open(path).read() for path in __import__("glob").glob("record/*.jsonl")):
            time.sleep(0.05)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    """
    assert jobs.shell(f'exec "$@" {redirection}', job).returncode == -signal.SIGKILL
    wait_until(lambda: (jobs.folder / "err").read_text().endswith("err" * 999_999 + "\nsaved\n"))


def test_job_can_go_on_writing_after_the_relay_was_killed(jobs):
    process = jobs.start(f"print(flush=True){AWAITS_GO}sys.stderr.write('x' * 999_999)")
    children = psutil.Process(process.pid).children()
    (relay,) = (child for child in children if {"relay_process.py", "stderr"} <= set(child.cmdline()))
    relay.kill()
    wait_until(lambda: not relay.is_running())
    (jobs.folder / "go").touch()
    assert process.stderr.read() == "x" * 999_999
    assert finish(process).returncode == 0


@pytest.mark.parametrize("redirection", ["> disk/log 2>&1", "> disk/log"])
def test_output_is_complete_if_the_full_disk_gets_room_again(jobs, mounts, disk, redirection):
    (disk / "filler").write_bytes(bytes(256 * 1024 - 4096))
    job = f"print(*range(3000), sep='\\n', flush=True){AWAITS_GO}"
    result = jobs.shell(f'"$@" {redirection}', job, "--notify", "rm -f disk/filler; touch go", mounts=mounts)
    assert result.returncode == 0
    assert (disk / "log").read_text() == LINES
    assert has_noted(jobs.folder, "disk-full")


@pytest.mark.parametrize(
    ("redirection", "stream", "lines"),
    [("> disk/log 2>&1", 1, 40_000), ("> disk/log", 1, BUFFER_BYTES // 5), ("2> disk/log", 2, 40_000)],
)
def test_job_outlives_a_full_disk_and_dropped_bytes_are_counted(jobs, mounts, disk, redirection, stream, lines):
    job = f"os.write({stream}, b'123456789\\n' * {lines}); os.write({stream}, b'the end\\n')"
    job += f"; os.fsync({stream}); open('done', 'w')"
    result = jobs.shell(f'nohup "$@" {redirection}', job, mounts=mounts)
    dropped = f"{10 * lines + 8 - (disk / 'log').stat().st_size:,} bytes of the job's output were dropped"
    assert (jobs.folder / "done").exists()
    assert (result.returncode, jobs.report["exit_code"]) == (125, 125)
    assert jobs.answer == ("disk-full", "certain", "error")
    assert jobs.report["findings"][0]["summary"].startswith(dropped)
    if redirection == "> disk/log":
        assert dropped in result.stderr
        assert recorded(jobs).stdout[-1] == "the end"
    else:
        assert recorded(jobs).log[-1] == "the end"


def test_failed_job_keeps_its_exit_code_and_its_verdict_when_the_log_is_full(jobs, mounts, disk):
    job = "print('x' * 300_000, flush=True); raise OSError(24, 'Too many open files')"
    assert jobs.shell('"$@" > disk/log 2>&1', job, mounts=mounts).returncode == 1
    cause, lost = jobs.report["findings"]
    assert (cause["cause"], lost["cause"], lost["severity"]) == ("fd-exhausted", "disk-full", "warning")
    assert re.match(r"[\d,]+ bytes of the job's output were dropped", lost["summary"])
    assert "Too many open files" in recorded(jobs).log[-1]


def test_lost_message_of_torchward_does_not_fail_the_job(jobs, mounts, disk):
    (disk / "filler").write_bytes(bytes(256 * 1024))
    job = "signal.signal(15, lambda *_: sys.exit()); os.kill(os.getppid(), 15); time.sleep(600)"
    assert jobs.shell('"$@" > disk/log 2>&1', job, mounts=mounts).returncode == 0


@pytest.mark.parametrize("size", [300_000, BUFFER_BYTES + 4_000_000], ids=["at the end", "with a full buffer"])
def test_wait_for_space_loses_no_output(jobs, mounts, disk, size):
    more_room = "sleep 1; mount --options-mode=ignore -o remount,size=24m disk"
    job = f"sys.stdout.write('x' * {size}); sys.stdout.flush(); time.sleep(0.5)"
    result = jobs.shell('"$@" > disk/log', job, "--wait-for-space", "5m", "--notify", more_room, mounts=mounts)
    assert (result.returncode, (disk / "log").stat().st_size) == (0, size)
