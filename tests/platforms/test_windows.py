"""Windows Python under wine, which enforces Windows' sharing modes and locks."""

import json
import pickle
import textwrap

import pytest

from tests.platforms.wine import Windows


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    machine = Windows(tmp_path_factory.mktemp("wine"))
    yield machine
    machine.close()


@pytest.fixture
def script(windows, tmp_path):
    """Run a script in `tmp_path`, after these arguments to Python. It must succeed."""

    def run(source, *arguments):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        done = windows.run(*arguments, "script.py", cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def test_run_starts_the_python_of_the_active_environment(script):
    done = script("""
        import os, subprocess, venv
        venv.create("env", system_site_packages=True)
        os.environ["PATH"] = os.path.abspath("env/Scripts") + os.pathsep + os.environ["PATH"]
        job = ["python", "-c", "import sys; print(sys.prefix)"]
        subprocess.run([os.path.abspath("env/Scripts/python.exe"), "-m", "torchward", "run", "--", *job], check=True)
    """)
    assert done.stdout.strip().endswith("\\env")


def test_the_folder_lock_keeps_a_second_job_out_until_the_first_dies(script, tmp_path):
    script("""
        import os, subprocess, sys
        from torchward.storage.lock import lock_folder

        hold = "from torchward.storage.lock import *; lock = lock_folder('.'); print(flush=True); input()"
        first = subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        first.stdout.readline()
        try:
            lock_folder(".")
            sys.exit("The second job got in.")
        except OSError as error:
            assert f"Another job (process {first.pid} " in str(error), error
        first.kill()
        first.wait()
        lock = lock_folder(".")
        assert lock.held
        lock.release()
    """)
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.parametrize("scanned", ["source", "target"])
def test_a_save_waits_for_a_virus_scan_and_stays_atomic(script, tmp_path, scanned):
    script(f"""
        import _winapi, os
        from torchward.storage.files.commit import commit

        def replace_during_a_scan(source, target, replace=os.replace, scans=[]):
            if not scans:
                scans.append(_winapi.CreateFile({scanned}, _winapi.GENERIC_READ, 3, 0, _winapi.OPEN_EXISTING, 0, 0))
            try:
                replace(source, target)
            except PermissionError:
                refusals.append(source)
                if len(refusals) == 3:
                    _winapi.CloseHandle(scans[0])
                raise

        with open("model.pt", "w") as file:
            file.write("old")
        old, refusals, os.replace = os.stat("model.pt"), [], replace_during_a_scan
        with commit("model.pt") as temp:
            temp.write(b"new")
        assert len(refusals) == 3 and not os.path.samestat(old, os.stat("model.pt"))
    """)
    assert {path.name for path in tmp_path.iterdir()} == {"script.py", "model.pt"}
    assert (tmp_path / "model.pt").read_text() == "new"


def test_a_file_that_the_script_holds_open_is_saved_without_a_wait(script, tmp_path):
    script("""
        import time
        from torchward.storage.files.commit import commit

        time.sleep = None
        with open("model.pt", "w+b") as own:
            with commit("model.pt") as temp:
                temp.write(b"new")
            assert own.read() == b"new"
    """)
    assert {path.name for path in tmp_path.iterdir()} == {"script.py", "model.pt"}


def test_run_puts_back_a_file_that_a_kill_cut_short(windows, tmp_path):
    (tmp_path / "state.pkl").write_bytes(old := pickle.dumps(list(range(1000))))
    job = "import os; file = open('state.pkl', 'wb'); os.kill(os.getpid(), 9)"
    done = windows.run("-m", "torchward", "run", "--", "python", "-c", job, cwd=tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"state.pkl": old}, done.stderr


def test_doctor_runs_to_its_end(windows, tmp_path):
    done = windows.run("-m", "torchward", "doctor", "--json", cwd=tmp_path)
    checks = {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}
    assert (checks["write"], checks["saves"], list(tmp_path.iterdir())) == ("ok", "ok", [])


def test_a_printed_command_works_in_cmd(script):
    done = script("""
        import subprocess, sys
        from torchward.findings.shell import command_line, shell_path

        with open("show.py", "w") as file:
            file.write("import sys; print(sys.argv[1:])")
        paths = ["C:\\\\My runs\\\\ada's & bo's.pt", "C:\\\\runs\\\\model.pt"]
        subprocess.run(f"python show.py {shell_path(paths[0])} {command_line(paths[1:])}", shell=True, check=True)
        print(paths)
    """)
    received, given = done.stdout.splitlines()
    assert received == given


def test_a_job_saves_loads_and_resumes_under_run(script, tmp_path):
    done = script(
        """
        import pickle, torch, torchward

        for value in (1, 2):
            torch.save(torch.full((3_000_000,), value), "guarded.pt")
            torchward.save_async(torch.full((9,), value), "library.pt").result()
            with open("own.pkl", "wb") as file:
                pickle.dump(value, file)
            assert torch.load("guarded.pt")[-1] == torchward.load("library.pt")[-1] == value
        assert hasattr(torch.save, "__wrapped__")
        for total in (3, 5):
            state = {"count": 0}
            with torchward.Checkpoints("run", keep=2) as checkpoints:
                for _ in checkpoints.steps(state, total, every=1):
                    state["count"] += 1
            assert state["count"] == total
        """,
        *("-m", "torchward", "run", "--", "python"),
    )
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"script.py", "guarded.pt", "library.pt", "own.pkl", "run/step-00000004.pt", "run/step-00000005.pt"}
    assert "without protection" not in done.stderr


def test_resume_is_refused_before_the_job_starts(windows, tmp_path):
    done = windows.run("-m", "torchward", "run", "--resume", "state", "--", "python", "-V", cwd=tmp_path)
    assert done.returncode and "--resume needs Linux or macOS" in done.stderr and not done.stdout
