"""Scripts that use files in odd ways behave the same with the guard as without it."""

import sys
import textwrap

import pytest

from tests.guard.jobs import files_in, run_guarded
from tests.support.processes import run

PRELUDE = """
import io, json, os, pickle, sys
for name, data in {"a.pkl": pickle.dumps([1] * 5000), "a.json": b'{"a": 1}', "a.log": b"old\\n"}.items():
    fd = os.open(name, os.O_WRONLY | os.O_CREAT, 0o640)
    os.write(fd, data)
    os.close(fd)
"""

SCRIPTS = {
    "attributes": """
        for name, mode in (("a.pkl", "wb"), ("a.json", "w"), ("a.pkl", "w+b"), ("a.json", "w+")):
            with open(name, mode) as f:
                print(type(f), f.name, f.mode, f.seekable(), f.readable(), f.isatty(), os.get_inheritable(f.fileno()))
                f.write(b"[1]" if "b" in mode else "[1]")
            print(f.closed)
        with open("a.json", "w", 1, "utf-16", "replace", "\\r\\n") as f:
            print(f, f.line_buffering, f.errors, f.write("é\\n"))
    """,
    "bad arguments": """
        for args, options in (
            (("a.pkl", "wb"), {"encoding": "utf-8"}), (("a.json", "w", 0), {}), (("no/a", "wb"), {}), ((".", "wb"), {}),
            ((None, "w"), {}), (("a\\0", "w"), {}), (("a.pkl", "wb"), {"closefd": False}), (("a.pkl", "wb"), {"x": 1}),
            (("a.pkl", "wb", 0), {"buffering": 0}), (("a.pkl", "xb"), {}),
        ):
            try:
                open(*args, **options)
            except Exception as error:
                print(type(error))
        os.remove("a.json")
    """,
    "tail -f": """
        for name in ("a.log", "a.pkl"):
            with open(name, "rb", 0) as tail, open(name, "wb") as f:
                f.write(b"new"), f.flush()
                print(tail.read())
    """,
    "lock": """
        import fcntl
        held = open("a.pkl", "rb")
        fcntl.flock(held, fcntl.LOCK_EX)
        with open("a.pkl", "wb") as f:
            try:
                fcntl.flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("locked")
    """,
    "flush, then rename": """
        with open("a.pkl", "wb") as f:
            pickle.dump(2, f), f.flush(), os.fsync(f.fileno())
            os.replace("a.pkl", "b.pkl")
            print(pickle.load(open("b.pkl", "rb")))
    """,
    "append and update": """
        with open("a.pkl", "ab") as f:
            pickle.dump(2, f)
        with open("a.json", "r+") as f:
            json.dump([], f)
    """,
    "memory map": """
        import mmap
        with open("a.pkl", "w+b") as f:
            f.truncate(100)
            memory = mmap.mmap(f.fileno(), 100)
        memory[:3] = b"new"
    """,
    "never closed": """
        f, g = open("a.pkl", "wb"), open("a.json", "w")
        pickle.dump(2, f), g.write("[2]")
    """,
    "exit inside with": """
        with open("a.pkl", "wb") as f:
            f.write(b"\\0anything")
            sys.exit()
    """,
    "saved while handling an error": """
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            with open("a.pkl", "wb") as f:
                f.write(b"\\0anything")
    """,
    "emptied on purpose": 'open("a.pkl", "wb").close(), open("a.json", "w").close()',
    "listing beside an open log": """
        with open("a.log", "w") as text, open("b.log", "wb") as binary:
            print(sorted(os.listdir()))
    """,
    "output of a subprocess": """
        import subprocess
        with open("a.log", "wb") as f:
            subprocess.run("ls -A", shell=True, stdout=f)
    """,
    "fork": """
        with open("a.pkl", "wb") as f:
            if os.fork() == 0:
                f.close(), sys.exit()
            os.wait(), pickle.dump(2, f)
    """,
    "seek and read back": """
        with open("a.pkl", "w+b") as f:
            pickle.dump(2, f), f.seek(0), print(pickle.load(f)), f.seek(0), f.truncate(), pickle.dump(3, f)
    """,
    "functions as values": """
        import inspect, pathlib, shutil
        class Backend:
            opener, dump = open, pickle.dump
        Backend().dump(obj=2, file=Backend().opener("a.pkl", "wb"))
        for function in (open, io.open, pickle.dump, json.dump, shutil.copyfile):
            print(function.__name__, inspect.signature(function), pickle.loads(pickle.dumps(function)) is function)
        print(open is io.open, pathlib.Path("a.json").write_text("[2]"), shutil.copyfile("a.json", dst="a.log"))
    """,
    "descriptors, openers and devices": """
        with open(os.open("a.pkl", os.O_WRONLY), "wb") as f:
            f.write(b"1")
        with open(b"a.json", "wb", opener=lambda path, flags: os.open(path, flags & ~os.O_TRUNC)) as f:
            f.write(b"2")
        with open(os.devnull, "wb") as f:
            pickle.dump(1, f)
        json.dump([1], sys.stdout), sys.stdout.flush(), pickle.dump("", sys.stdout.buffer, 0)
    """,
    "compressed": """
        import gzip, tarfile, zipfile
        with gzip.GzipFile("a.pkl", "wb", mtime=0) as f:
            pickle.dump(2, f)
        for _ in range(2):
            with zipfile.ZipFile("a.zip", "w") as archive:
                archive.writestr(zipfile.ZipInfo("a"), "1")
    """,
    "at shutdown": """
        import atexit
        class Saves:
            def __del__(self, open=open, dump=pickle.dump):
                with open("a.pkl", "wb") as f:
                    dump(2, f)
        keep = Saves()
        atexit.register(lambda: json.dump([2], open("a.json", "w")))
    """,
    "a download that is resumed": """
        data = pickle.dumps([2] * 9000)
        try:
            with open("a.pkl", "wb") as f:
                f.write(data[:100])
                raise ConnectionError
        except ConnectionError:
            with open("a.pkl", "ab") as f:
                f.write(data[os.path.getsize("a.pkl") :])
    """,
    "a fallback after a serializer failed": """
        with open("a.json", "w") as f:
            try:
                json.dump({"a": {1}}, f)
            except TypeError:
                f.seek(0), f.truncate(), f.write(repr({"a": {1}}))
    """,
    "an archive that is ended early on purpose": """
        import zipfile
        for stop in (3, 1):
            try:
                with zipfile.ZipFile("a.zip", "w") as archive:
                    for number in range(stop):
                        archive.writestr(zipfile.ZipInfo(str(number)), "1")
                    raise StopIteration
            except StopIteration:
                print(zipfile.ZipFile("a.zip").namelist())
    """,
    "an archive and a manifest of their own folder": """
        import tarfile
        for _ in range(2):
            with tarfile.open("code.tar", "w") as archive:
                archive.add(".")
        print(sorted(tarfile.open("code.tar").getnames())), os.remove("code.tar")
        with open("a.json", "w") as f:
            json.dump(sorted(os.listdir()), f)
    """,
    "more open files than half the limit": """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        for _ in range(2):
            files = [open(f"{number}.bin", "wb") for number in range(140)]
            for f in files:
                f.write(b"\\0"), f.close()
    """,
    "records that cannot be pickled are skipped": """
        for records in ([1, 2, 3], [4, lambda: 0, 5], [6, lambda: 0]):
            with open("a.pkl", "wb") as f:
                for record in records:
                    try:
                        pickle.dump(record, f)
                    except Exception:
                        pass
            print(pickle.load(open("a.pkl", "rb")))
    """,
    "a side file inside a serializer": """
        def default(value):
            with open("a.pkl", "wb") as side:
                side.write(b"\\0"), side.flush(), os.fsync(side.fileno())
        with open("a.json", "w") as f:
            json.dump({1}, f, default=default)
    """,
    "a child that exits without closing": """
        if os.fork() == 0:
            f = open("a.pkl", "wb")
            os._exit(0)
        os.wait()
    """,
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        def save(_):
            with open("a.pkl", "wb") as f:
                pickle.dump(2, f)
        list(ThreadPoolExecutor(4).map(save, range(40)))
    """,
    "folder removed while open": """
        import shutil
        os.mkdir("d"), os.rename("a.pkl", "d/a.pkl")
        with open("d/a.pkl", "wb") as f:
            shutil.rmtree("d")
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_working_script_is_not_changed(tmp_path, name):
    source = PRELUDE + textwrap.dedent(SCRIPTS[name])
    (plain := tmp_path / "plain").mkdir()
    (guarded := tmp_path / "guarded").mkdir()
    (plain / "job.py").write_text(source)
    expected, result = run(sys.executable, "job.py", cwd=plain), run_guarded(guarded, source)
    assert expected.returncode == 0, expected.stderr
    assert (result.returncode, result.stdout, result.stderr) == (0, expected.stdout, expected.stderr)
    assert files_in(guarded) == files_in(plain)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 re-raises with the traceback that it caught")
def test_a_traceback_from_open_shows_no_frame_of_the_guard(tmp_path):
    result = run_guarded(tmp_path, "open('missing')")
    assert result.stderr == run(sys.executable, tmp_path / "job.py", cwd=tmp_path).stderr
