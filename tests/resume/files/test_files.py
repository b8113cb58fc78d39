import gzip
import os
import shutil
import zipfile

import pytest

SCRIPTS = {
    "logs kept open": """
        logging.basicConfig(filename="append.log", level=logging.INFO)
        logging.getLogger().addHandler(logging.FileHandler("write.log", "w"))
        logging.info("set-up")
        table, raw = open("table.csv", "w", newline="", encoding="utf-8-sig"), open("raw.bin", "wb", 0)
        writer = csv.writer(table)
        writer.writerow(["step", "loss"])
        sys.stdout = open("out.txt", "a")
        for step in steps(20, lambda: (logging.info("epoch"), writer.writerow(["epoch"]))):
            logging.info("step %d", step)
            writer.writerow([step, 1 / (step + 1)])
            raw.write(bytes([step]))
            print(step, "x" * 3000)
    """,
    "files opened for each row": """
        if not os.path.exists("results.csv"):
            Path("results.csv").write_text("step\\n")
        for step in steps(20):
            with open("results.csv", "a") as file:
                file.write(f"{step}\\n")
            fd = os.open("low.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            os.write(fd, b"%d\\n" % step)
            os.close(fd)
            with os.fdopen(os.open("fd.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT), "a") as file:
                print(step, file=file)
            if step > 8:
                with Path("late.txt").open("a") as file:
                    print(step, file=file)
            assert len(open("results.csv").readlines()) == step + 2
    """,
    "a set-up that clears its folder": """
        shutil.rmtree("out", ignore_errors=True)
        os.makedirs("out/samples")
        with open("out/config.json", "x") as file:
            json.dump({"lr": 1}, file)
        assert json.load(open("out/config.json")) == {"lr": 1}
        assert sorted(os.listdir("out")) == ["config.json", "samples"] and not glob.glob("out/samples/*")
        for step in steps(20):
            os.mkdir(f"out/samples/{step}")
            Path(f"out/samples/{step}/image").write_bytes(bytes([step]))
            Path(f"out/samples/{step}/done").touch(exist_ok=False)
            assert len(list(Path("out").rglob("image"))) == len(list(os.walk("out/samples"))) - 1 == step + 1
    """,
    "a set-up that wants a new folder": """
        out = next(path for n in range(9) if not (path := Path(f"runs/exp{n}")).exists())
        out.mkdir(parents=True)
        (out / "config").write_text("lr")
        for step in steps(20):
            if step > 16:
                (out / "model").write_text(str(step))
    """,
    "a set-up that deletes and renames": """
        if os.path.exists("log.txt"):
            os.rename("log.txt", "log.old")
        Path("best").unlink(missing_ok=True)
        os.makedirs("parts")
        Path("parts/a").write_text("a")
        shutil.copytree("parts", "copy")
        shutil.move("copy", "moved")
        assert Path("moved/a").read_text() == "a" and not os.path.exists("copy")
        shutil.rmtree("parts")
        for step in steps(20, lambda: Path("best").write_text("untrained")):
            print(step, file=open("log.txt", "a"))
            if step == 2:
                Path("best").write_text("trained")
    """,
    "checkpoints that rotate": """
        os.makedirs("ckpt", exist_ok=True)
        for step in steps(20, lambda: Path("ckpt/-1.pkl").write_text("untrained")):
            with open("ckpt/tmp", "wb") as file:
                pickle.dump(step, file)
            os.replace("ckpt/tmp", f"ckpt/{step}.pkl")
            if step:
                os.remove(f"ckpt/{step - 2}.pkl")
                os.remove("latest")
                os.rename("last", "previous")
            os.symlink(f"ckpt/{step}.pkl", "latest")
            shutil.copy("latest", "last")
            assert pickle.load(open("last", "rb")) == step and len(os.listdir("ckpt")) == 2
            with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
                file.write(str(step))
            os.replace(file.name, "status")
    """,
    "folders that rotate": """
        for step in steps(20):
            os.mkdir("new")
            Path("new/weights").write_text(str(step))
            if step:
                assert Path("current/weights").read_text() == str(step - 1)
                shutil.rmtree("old", ignore_errors=True)
                os.rename("current", "old")
            os.rename("new", "current")
    """,
    "files that are read and written again": """
        json.dump([], open("history.json", "w"))
        Path("counter").write_text("")
        progress = open("progress", "w+")
        for step in steps(20):
            history = json.load(open("history.json"))
            with open("history.json", "w") as file:
                json.dump([*history, step], file)
            with open("counter", "r+") as file:
                count = int(file.read() or 0)
                file.seek(0)
                file.write(str(count + 1))
                file.truncate()
            progress.seek(0)
            text = progress.read()
            progress.seek(0)
            progress.write(f"{step} {text}")
            progress.flush()
    """,
    "a log that rolls over": """
        from logging.handlers import RotatingFileHandler
        logging.basicConfig(handlers=[RotatingFileHandler("log", maxBytes=60, backupCount=20)], level=logging.INFO)
        for step in steps(20):
            logging.info("step %d", step)
    """,
    "a second phase that reads the first one's output": """
        def second_phase():
            os.mkdir("phase2")
            if not os.path.exists("best"):
                Path("best").write_text("first phase")
            assert Path("best").read_text() == "first phase"
        for step in steps(20, second_phase):
            Path("phase2/model").write_text(str(step))
    """,
    "the best model in a temporary folder": """
        with tempfile.TemporaryDirectory() as folder:
            best = Path(folder, "best")
            best.write_text("untrained")
            for step in steps(20):
                if step in (2, 12):
                    best.write_text(f"{best.read_text()} {step}")
            shutil.copy(best, "final")
    """,
    "a thread that writes": """
        import queue, threading
        rows = queue.Queue()
        def write():
            while (row := rows.get()) is not None:
                print(row, file=open("events", "a"))
                rows.task_done()
        (thread := threading.Thread(target=write)).start()
        for step in steps(20):
            rows.put(step)
            rows.join()
        rows.put(None)
        thread.join()
    """,
    "a memory map": """
        import mmap
        with open("predictions", "w+b") as file:
            file.truncate(20)
            predictions = mmap.mmap(file.fileno(), 20)
        for step in steps(20):
            predictions[step] = step + 1
            predictions[0] += step
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_files_end_as_in_an_unbroken_run_and_a_refusal_changes_nothing(job, name):
    job.write(SCRIPTS[name])
    job.run(snapshot=4, kill=13)
    before = job.everything()
    job.run(refuse=True)
    assert job.everything() == before
    job.run(kill=6)  # In the replay.
    assert {path: found for path, found in job.everything().items() if path in before} == before
    job.run(kill=10)  # After the proof, with no new snapshot.
    job.run(snapshot=11, kill=16)
    assert "Not rolled back" not in job.run().stderr
    assert job.contents() == job.unbroken()


ROWS = """
    for step in steps(12):
        is_new = not os.path.exists("results.csv")
        with open("results.csv", "a") as file:
            file.write("job,step\\n" * is_new + f"ours,{step}\\n")
        if step in (2, 6, 8) and "QUIET" not in os.environ:
            os.system(f"echo theirs,{step} >> results.csv")
"""


def test_only_this_jobs_rows_are_rolled_back_and_they_are_kept(job):
    job.write(ROWS)
    job.run(snapshot=4, kill=10)
    with open(job.work / "results.csv", "a") as other_job:
        print("theirs,late", file=other_job, flush=True)
        job.environment = {"QUIET": "1"}
        assert "kept in" in job.run().stderr
        print("theirs,still open", file=other_job)
    rows = (job.work / "results.csv").read_text().splitlines()
    assert [row for row in rows if "ours" in row] == [f"ours,{step}" for step in range(12)]
    assert [row[7:] for row in rows if "theirs" in row] == ["2", "6", "8", "late", "still open"]
    assert job.removed_rows()["results.csv"].decode().split() == [f"ours,{step}" for step in range(4, 10)]


def test_rows_are_found_after_another_jobs_rollback_has_moved_them(job):
    job.write(ROWS)
    job.run(snapshot=4, kill=10)
    table = job.work / "results.csv"
    table.write_text(table.read_text().replace("theirs,2\n", "").replace("theirs,6\n", ""))
    job.environment = {"QUIET": "1"}
    job.run()
    assert sorted(table.read_text().split()) == sorted(["job,step", "theirs,8", *(f"ours,{n}" for n in range(12))])


def test_a_job_that_is_resumed_in_a_copy_of_its_folder_leaves_the_original_alone(job):
    job.write(SCRIPTS["files opened for each row"])
    job.run(snapshot=4, kill=13)
    original, before = job.work, job.contents()
    job.work = shutil.copytree(original, job.root / "copy")
    job.run()
    assert job.contents() == job.unbroken()
    job.work = original
    assert job.contents() == before


def test_a_snapshot_of_another_journal_rolls_nothing_back(job):
    job.write(SCRIPTS["logs kept open"])
    job.run(snapshot=4, kill=13)
    snapshot = (job.state / "snapshot.json").read_text()
    shutil.rmtree(job.state)
    job.state.mkdir()
    job.run(kill=13)
    (job.state / "snapshot.json").write_text(snapshot)
    before = job.contents()["append.log"]
    job.run()
    assert job.contents()["append.log"].startswith(before)


def test_the_header_of_a_table_that_others_have_joined_stays(job):
    job.write(ROWS)
    job.run(snapshot=0, kill=5)
    job.environment = {"QUIET": "1"}
    job.run()
    assert (job.work / "results.csv").read_text().split() == ["job,step", "theirs,2", *(f"ours,{n}" for n in range(12))]


def test_a_file_that_someone_else_has_replaced_is_left_and_named(job):
    job.write("""
        for step in steps(12):
            if step in (1, 9):
                Path("notes").write_text(f"step {step}")
    """)
    job.run(snapshot=4, kill=10)
    (job.work / "notes").write_text("theirs")
    assert "another program: notes" in job.run(kill=8).stderr
    assert (job.work / "notes").read_text() == "theirs"


def test_a_background_save_that_ends_after_the_snapshot_is_not_taken_away(job):
    job.write("""
        import threading
        go = threading.Event()
        saver = threading.Thread(target=lambda: (go.wait(), Path("epoch1").write_bytes(b"weights")))
        for step in steps(12):
            if step == 3:
                saver.start()
            if step == 5 and saver.is_alive():
                go.set()
                saver.join()
    """)
    job.run(snapshot=4, kill=10)
    job.run()
    assert job.contents() == {"epoch1": b"weights"}


def test_files_written_from_outside_python_are_named(job):
    job.write("""
        import sqlite3
        database = sqlite3.connect("metrics.db", isolation_level=None)
        database.execute("create table if not exists loss (step)")
        for step in steps(12):
            time.sleep(0.02 * (step == 5))
            database.execute("insert into loss values (?)", [step])
    """)
    job.run(snapshot=4, kill=10)
    assert "so not rolled back: metrics.db" in job.run().stderr


def test_a_large_checkpoint_is_neither_copied_nor_lost(job):
    job.write("""
        def save(path):
            with open(path, "wb") as file:
                file.truncate(100 << 20)
        for step in steps(14):
            if step in (1, 8):
                save("tmp")
                os.replace("tmp", "best")
                save(f"epoch{step}")
            if step == 8:
                os.remove("epoch1")
    """)
    job.run(snapshot=4, kill=10)
    assert sum(path.stat().st_size for path in job.state.rglob("*")) < 1 << 20
    assert "another program: best." in job.run(kill=8).stderr
    assert os.listdir(job.work) == ["best"]


def test_a_large_checkpoint_that_is_already_deleted_can_be_deleted_again(job):
    job.write("""
        for step in steps(14):
            if step == 1:
                open("old", "wb").truncate(100 << 20)
            if step == 8:
                os.remove("old")
    """)
    job.run(snapshot=4, kill=10)
    job.run()
    assert not os.listdir(job.work)


def test_names_that_hold_the_time_lead_to_the_first_launchs_files(job):
    job.write("""
        out = f"runs/{time.time_ns()}"
        os.makedirs(out)
        log = open(f"train-{time.time_ns()}.log", "w")
        for step in steps(12):
            print(step, file=log, flush=True)
            if step == 1:
                Path(out, "best").write_text("best")
        shutil.copy(f"{out}/best", f"{out}/final")
    """)
    job.run(snapshot=4, kill=9)
    before = job.everything()
    job.run(refuse=True)
    assert job.everything() == before
    job.run(kill=8)
    job.run()
    (out,), (log,) = job.work.glob("runs/*"), job.work.glob("*.log")
    assert sorted(os.listdir(out)) == ["best", "final"]
    assert log.read_text().split() == list(map(str, range(12)))


def test_caches_and_scratch_files_work_while_the_job_catches_up(job):
    job.write("""
        import subprocess
        if not os.path.exists("data/cache"):
            print("building")
            os.makedirs("data", exist_ok=True)
            Path("data/cache.tmp").write_bytes(bytes(2 << 20))
            os.rename("data/cache.tmp", "data/cache")
        subprocess.run(["test", "-s", "data/cache"], check=True)
        scratch = tempfile.TemporaryDirectory()
        for step in steps(12):
            Path(scratch.name, "text").write_text(str(step))
            assert subprocess.check_output(["cat", f"{scratch.name}/text"]) == b"%d" % step
        scratch.cleanup()
    """)
    job.environment = {"PYTHONUNBUFFERED": "1"}
    job.run(snapshot=4, kill=9)
    assert "building" not in job.run(kill=9).stdout
    (job.work / "data/cache").unlink()
    assert "building" in job.run().stdout
    assert os.listdir(job.work / "data") == ["cache"]


def test_a_set_up_that_clears_a_folder_deletes_nothing_that_it_did_not_write(job):
    job.write("""
        shutil.rmtree("out", ignore_errors=True)
        os.makedirs("out", exist_ok=True)
        for step in steps(12):
            pass
    """)
    job.run(snapshot=4, kill=9)
    (job.work / "out/notes").write_text("mine")
    job.run()
    assert (job.work / "out/notes").read_text() == "mine"


def test_a_launch_that_was_killed_before_its_first_snapshot_does_not_block_the_next(job):
    job.write("""
        os.makedirs("out")
        for step in steps(12):
            pass
    """)
    job.run(kill=1)
    job.run()


def test_a_compressed_log_is_continued(job):
    job.write("""
        with gzip.open("log.gz", "wt") as log:
            for step in steps(12):
                print("step", step, file=log)
    """)
    job.run(snapshot=4, kill=9)
    job.run()
    assert gzip.decompress((job.work / "log.gz").read_bytes()).decode() == "".join(f"step {n}\n" for n in range(12))


def test_an_archive_that_is_kept_open_is_named_at_the_snapshot_and_refused(job):
    job.write("""
        import zipfile
        with zipfile.ZipFile("samples.zip", "w") as archive:
            for step in steps(12):
                archive.writestr(str(step), "sample")
    """)
    assert "keeps the archive samples.zip open" in job.run(snapshot=4).stderr
    assert "CannotContinueFile" in job.run(expect=1).stderr
    assert len(zipfile.ZipFile(job.work / "samples.zip").namelist()) == 12


def test_a_worker_that_was_forked_while_catching_up_writes_through_after_the_proof(job):
    job.write("""
        import multiprocessing
        log = open("worker.log", "a", 1)
        def write(step):
            print(step, file=log)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            for step in steps(12):
                if step in (1, 9):
                    pool.apply(write, [step])
    """)
    job.run(snapshot=4)
    job.run()
    assert (job.work / "worker.log").read_text() == "1\n9\n"


def test_the_guarded_savers_are_held_back_and_rolled_back(job):
    job.write("""
        import numpy, torch, torchward
        from safetensors.torch import load_file, save_file
        def save(step):
            weights = {"w": torch.full([100_000], step)}
            torch.save(weights, "last.pt")
            torch.save(step, f"small{step}.pt")
            torchward.save(weights, "library.pt")
            save_file(weights, "model.safetensors")
            numpy.save("array.npy", weights["w"].numpy())
            assert torch.load("last.pt")["w"][0] == numpy.load("array.npy")[0] == torch.load(f"small{step}.pt") == step
            assert load_file("model.safetensors")["w"][0] == torch.load("last.pt", mmap=True)["w"][0] == step
        save(-2)
        for step in steps(12, lambda: save(-1)):
            if step in (2, 5, 9):
                save(step)
    """)
    job.run(snapshot=4, kill=10)
    before = job.everything()
    job.run(refuse=True)
    assert job.everything() == before
    job.run(kill=8)
    assert {name for name in job.contents() if "small" in name} == {f"small{step}.pt" for step in (-2, -1, 2, 5)}
    for name in ("last.pt", "library.pt", "model.safetensors", "array.npy"):
        assert (5).to_bytes(8, "little") * 1000 in job.contents()[name]
