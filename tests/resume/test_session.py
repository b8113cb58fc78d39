"""Verdicts, signals, `--accept-changes`, and what a snapshot holds and costs."""

import json
import pickle
import signal

import pytest
import torch

from torchward.record import events
from torchward.resume import notes
from torchward.resume.protocol import REFUSED_EXIT_CODE

PLAIN = """
lr, epochs = float(os.environ.get("LR", 0.01)), int(os.environ.get("EPOCHS", 4))
optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
for epoch in range(epochs):
    for x, y in DataLoader(data, 4, shuffle=True):
        step(model, optimizer, x + float(os.environ.get("SHIFT", 0)), y * float(os.environ.get("SCALE", 1)))
    scheduler.step()
    torch.save(model.state_dict(), "model.pt")
print("last", epoch, optimizer.param_groups[0]["lr"])
report(model)
"""


def contents(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.suffix in (".pt", ".py") or "resume-" in path.name}


def refusal_of(launch):
    assert launch.code == REFUSED_EXIT_CODE, str(launch)
    return launch.one(events.ResumeRefused)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT"])
def test_a_signal_saves_the_step_and_then_has_its_usual_effect(script, name):
    launch = (job := script(PLAIN)).run(stop_at=8, signal=name)
    saved = launch.all(events.SnapshotSaved)[-1]
    assert (saved.step, saved.position, saved.signal) == (8, "epoch 1, batch 2", getattr(signal, name))
    assert not list(job.state.glob(".torchward-lock*"))
    assert launch.code == (130 if name == "SIGINT" else -getattr(signal, name))


def test_a_signal_that_kills_the_workers_too_still_gives_a_proof(script):
    source = """
        class Noisy(Dataset):
            def __len__(self):
                return 96
            def __getitem__(self, index):
                return torch.randn(4), torch.randn(1)
        for epoch in range(2):
            for x, y in DataLoader(Noisy(), 4, shuffle=True, num_workers=2, prefetch_factor=1):
                step(model, optimizer, x, y)
        report(model)
    """
    script(source).assert_resumes_exactly(8, 15, to_group=True)


@pytest.mark.parametrize("where", ["before the loop", "in the loop"])
def test_the_scripts_own_handler_runs_after_the_snapshot_and_its_flag_is_not_saved(script, where):
    source = f"""
        asked = []
        install = lambda: signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
        {"install()" if where == "before the loop" else ""}
        for iteration in range(30):
            if iteration == 2:
                install()
            step(model, optimizer, X, Y)
            if asked:
                sys.exit(7)
        report(model)
    """
    job = script(source)
    assert job.run(stop_at=8).code == 7
    assert job.run().result == job.unbroken().result


def test_an_ignored_signal_stays_ignored(script):
    launch = script("signal.signal(signal.SIGHUP, signal.SIG_IGN)\n" + PLAIN).run(stop_at=8, signal="SIGHUP")
    assert launch.result
    assert not launch.all(events.StopSignalSeen)


def test_a_second_ctrl_c_stops_at_once(script):
    source = """
        for iteration in range(30):
            step(model, optimizer, X, Y)
            if iteration == 10:
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
                print("went on")
    """
    launch = script(source).run()
    assert launch.code == 130
    assert "went on" not in launch.output


@pytest.mark.parametrize("fault", ["signal.raise_signal(signal.SIGINT)", "1 / 0"])
def test_a_traceback_from_between_two_steps_has_only_the_scripts_frames(script, fault):
    source = f"""
        import traceback
        def batches():
            for number in range(30):
                if number == 10:
                    {fault}
                yield X, Y
        try:
            for x, y in batches():
                step(model, optimizer, x, y)
        except BaseException as error:
            print("frames", {{os.path.basename(each.filename) for each in traceback.extract_tb(error.__traceback__)}})
    """
    assert "frames {'train.py'}" in script(source).run().output


def test_after_a_kill_the_newest_snapshot_with_a_proof_is_used(script):
    job = script(PLAIN)
    job.run(stop_at=8)
    (job.state / "resume-00000008.json").write_text(json.dumps(vars(notes.read(str(job.state), 8)) | {"proof": None}))
    launch = job.run()
    assert (launch.one(events.Resumed).step, launch.one(events.Resumed).verdict) == (3, "exact")
    assert launch.result == job.unbroken().result


def test_kills_between_snapshots_on_the_clock_lose_nothing(script):
    job = script(PLAIN.replace("    scheduler.step()", "        time.sleep(0.02)\n    scheduler.step()"))
    for _ in range(2):
        assert job.run(stop_at=11, signal="SIGKILL", save_every=0.001).code == -signal.SIGKILL
    assert job.run().result == job.unbroken().result
    assert len(list(job.state.glob("*.pt"))) == len(list(job.state.glob("resume-*"))) <= 2


def test_a_damaged_snapshot_is_passed_over(script):
    job = script(PLAIN)
    job.run(stop_at=8)
    path = job.state / "step-00000008.pt"
    path.write_bytes(path.read_bytes()[:-200])
    launch = job.run()
    assert launch.one(events.Resumed).step == 3
    assert launch.result == job.unbroken().result


def test_a_stop_in_the_last_steps_resumes(script):
    script(PLAIN).assert_resumes_exactly(23)


def test_a_small_difference_in_the_loss_is_close_only_on_other_hardware(script):
    job = script(PLAIN)
    job.run(stop_at=8)
    assert (
        "the loss" in refusal_of(job.run(env={"SCALE": "1.0002"})).differences[0]
    )  # The same CPU does not explain it.
    proof = notes.read(str(job.state), 8)
    proof.proof["cpu"] = "another"
    (job.state / "resume-00000008.json").write_bytes(proof.encode())
    launch = job.run(env={"SCALE": "1.0002"})
    assert launch.one(events.Resumed).verdict == "close"
    assert launch.result


def test_steps_that_are_too_slow_to_record_are_unverified(script):
    pause = (
        "        if epoch == 1 and os.environ.get('SLOW') and (slow := slow + 1) > 2:\n            time.sleep(500)\n"
    )
    job = script("slow = 0" + PLAIN.replace("    scheduler.step()", pause + "    scheduler.step()"))
    assert job.run(stop_at=8, env={"SLOW": "1"}, patch={"session._SECONDS_FOR_PROOF": 0.1}).code == -signal.SIGTERM
    launch = job.run(env={"SLOW": ""})
    assert (launch.one(events.Resumed).step, launch.one(events.Resumed).verdict) == (8, "unverified")
    assert launch.result == job.unbroken().result


@pytest.mark.parametrize(("env", "difference"), [({"SHIFT": "1"}, "other inputs"), ({"SCALE": "1.1"}, "the loss of")])
def test_a_replay_that_differs_is_refused_and_changes_nothing(script, env, difference):
    job = script(PLAIN)
    job.run(stop_at=10)
    before = contents(job.state, job.folder)
    refused = refusal_of(job.run(env=env))
    assert difference in refused.differences[0]
    assert contents(job.state, job.folder) == before
    assert job.run().result == job.unbroken().result


def test_a_changed_source_is_refused_until_it_is_accepted(script):
    job = script(PLAIN)
    job.run(stop_at=8)
    (job.folder / "train.py").write_text(
        "# moved\nfor n in range(2): print(abs(n), n.conjugate2 if 0 else 0)\n" + job.source
    )
    assert refusal_of(job.run()).differences == ["train.py has changed"]
    assert job.run(accept_changes=True, stop_at=9).one(events.Resumed).verdict == "exact"
    assert job.run().result == job.unbroken().result


def test_accepted_changes_to_settings_take_effect(script):
    job = script(PLAIN)
    job.run(stop_at=8)
    launch = job.run(accept_changes=True, env={"LR": "0.64", "EPOCHS": "6"})
    assert launch.one(events.Resumed).verdict == "unverified"
    assert "last 5 0.01\n" in launch.output


def test_data_that_only_evaluation_uses_must_be_the_same(script):
    job = script('validation = torch.full((9,), float(os.environ.get("V", 0)))\n' + PLAIN)
    job.run(stop_at=8)
    assert refusal_of(job.run(env={"V": "1"})).differences == ["validation differs"]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        ("(line for line in open('train.py'))", "next(thing)"),
        ("(pipe := __import__('multiprocessing').Pipe())[0]", "pipe[1].send(1); thing.recv()"),
        (
            "__import__('queue').Queue()",
            "(thread := __import__('threading').Thread(target=thing.put, args=[1])).start(); thing.get()",
        ),
        ("__import__('hashlib').sha256()", "thing.update(b'x')"),
        (
            "__import__('sqlite3').connect(':memory:')",
            "thing.execute(f'create table t{iteration} as select 1').execute(f'delete from t{iteration}')",
        ),
    ],
)
def test_changing_state_that_cannot_be_saved_is_named_at_once_and_refused(script, make, change):
    job = script(f"thing = {make}\nfor iteration in range(30):\n    step(model, optimizer, X, Y)\n    {change}")
    first = job.run(stop_at=8)
    assert first.all(events.UnsavedState)[0].values[0].startswith(("thing", "pipe"))
    assert first.events.index(first.all(events.UnsavedState)[0]) < first.events.index(
        first.all(events.SnapshotSaved)[0]
    )
    assert refusal_of(job.run()).differences[0].startswith(("thing", "pipe"))
    assert job.run(accept_changes=True).code == 0


def test_a_cache_that_cannot_be_saved_is_named(script):
    source = """
        import functools
        anchor = functools.lru_cache(lambda: torch.rand(1))
        for iteration in range(9):
            step(model, optimizer, X, Y + anchor())
    """
    assert "leave out anchor (a functools" in script(source).run().one(events.Notice).text


def test_a_script_that_no_longer_reaches_the_position_is_refused(script):
    job = script(PLAIN.replace("    for x, y", "    assert not os.environ.get('FAIL'), 'my message'\n    for x, y"))
    job.run(stop_at=8)
    launch = job.run(env={"FAIL": "1"})
    assert "my message" in launch.output
    assert refusal_of(launch).differences == ["AssertionError: my message"]


def test_catching_up_prints_nothing_about_the_untrained_model(script):
    job = script(
        "for fold in 'ab':\n    for n in range(9):\n        step(model, optimizer, X, Y)\n    print(fold, 'ends')"
    )
    job.run(stop_at=11)
    assert job.run().output == "b ends\n"


@pytest.mark.parametrize("loop", ["list(map(lambda n: step(model, optimizer, X, Y), range(9)))", "THREAD"])
def test_a_script_whose_loop_is_not_found_runs_as_usual_and_the_user_is_told(script, loop):
    in_thread = """
import threading
def work():
    for n in range(9):
        step(model, optimizer, X, Y)
thread = threading.Thread(target=work); thread.start(); thread.join()"""
    job = script(loop.replace("THREAD", in_thread) + "\nreport(model)")
    launch = job.run()
    assert launch.result == job.unbroken().result
    assert "loop" in launch.one(events.SnapshotsUnavailable).reason
    assert job.run(stop_at=5).code == -signal.SIGTERM


def test_plain_torch_reads_the_weights_and_no_setting_is_stored(script):
    source = """
        config = {"api_key": "key-3f9a1c77e2", "dataset": "/data/private-corpus", "lr": 0.123456}
        def one_epoch(path):
            header = f"Bearer {os.environ['HF_TOKEN']} {config['api_key']}"
            settings = dict(config)
            for x, y in DataLoader(data, 4):
                step(model, optimizer, x, y)
            return header, path, settings
        for epoch in range(4):
            last = one_epoch(config["dataset"])
        report(model, last)
    """
    job, env = script(source), {"HF_TOKEN": "hf_aBcD1234eFgH5678"}
    job.run(stop_at=8, env=env)
    stored = b"".join(path.read_bytes() for path in job.state.rglob("*") if path.is_file())
    for setting in (b"key-3f9a", b"private-corpus", b"hf_aBcD", pickle.dumps(0.123456, 2)[2:-1]):
        assert setting not in stored
    weights = torch.load(job.state / "step-00000008.pt", weights_only=True)["model"]
    assert (weights["1.num_batches_tracked"], len(weights)) == (8, 9)
    assert job.run(env=env).result == job.unbroken(env=env).result


def test_no_code_is_run_from_a_snapshot(script):
    job = script(PLAIN)
    job.run(stop_at=8)
    data = torch.load(path := job.state / "step-00000008.pt")
    payload = f"cos\nmkdir\n(V{job.root / 'ran'}\ntR.".encode()
    data["torchward"]["resume"]["graph"] = torch.tensor(list(payload), dtype=torch.uint8)
    torch.save(data, path)
    assert "cannot be loaded" in refusal_of(job.run()).reason
    assert not (job.root / "ran").exists()


@pytest.mark.parametrize(
    "planted",
    [
        ("Value", ("pathlib", "Path"), None, {0: "ran"}, True, None, (), True, ("pathlib", "os.mkdir")),
        ("Named", ("builtins", "type"), None, {}, True, None, (), True, ("__main__", "os.mkdir")),
        ("Instance", ("subprocess", "Popen"), None, {}, True, None, (), True, None),
    ],
)
def test_a_snapshot_cannot_name_a_function_or_a_class_that_acts_on_the_machine(script, planted):
    job = script(PLAIN)
    job.run(stop_at=8)
    data = torch.load(path := job.state / "step-00000008.pt")
    graph = pickle.loads(bytes(data["torchward"]["resume"]["graph"].tolist()))
    graph["objects"][graph["roots"]["module", "train.py", "__main__"]][3]["planted"] = (len(graph["objects"]),)
    graph["objects"].append(planted)
    data["torchward"]["resume"]["graph"] = torch.tensor(list(pickle.dumps(graph)), dtype=torch.uint8)
    torch.save(data, path)
    assert refusal_of(job.run()).differences[0].startswith("planted: ")
    assert not (job.folder / "ran").exists()


def test_a_small_array_that_holds_the_time_of_the_start_is_no_obstacle(script):
    script("started = np.array([time.time()])" + PLAIN).assert_resumes_exactly(8)


def test_tensors_that_have_not_changed_are_not_written(script):
    source = """
        model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 1))
        model[:2].requires_grad_(False)
        optimizer = torch.optim.Adam(model[2].parameters())
        corpus, samples = torch.randn(500, 500), [(f"{n}.jpg", n) for n in range(50_000)]
        for iteration in range(20):
            rows = corpus[iteration:]
            step(model, optimizer, rows[:24, :4], Y)
            model[0].bias.data += 1
        report(model)
    """
    job = script(source)
    assert job.run(stop_at=8).all(events.SnapshotSaved)[-1].bytes < 60_000
    assert job.run().result == job.unbroken().result


@pytest.mark.parametrize("workers", [0, 2])
def test_catching_up_does_not_load_the_skipped_batches(script, workers):
    source = f"""
        class Large(Dataset):
            def __len__(self):
                return 2000
            def __getitem__(self, index):
                os.write(1, b".")
                return X[index % 24], Y[index % 24]
        for index, (x, y) in enumerate(DataLoader(Large(), 2, shuffle=True, num_workers={workers})):
            step(model, optimizer, x, y)
            if index == 110:
                break
    """
    job = script(source)
    job.run(stop_at=100)
    launch = job.run(env={"TORCHWARD_DEBUG": "1"})
    assert launch.one(events.Resumed).verdict == "exact"
    assert sum(len(line) - len(line.lstrip(".")) for line in launch.output.splitlines()) < 50


def test_a_large_mapped_file_is_not_read(script):
    source = """
        import mmap, resource
        with open("tokens.bin", "wb") as file:
            file.truncate(300 << 20)
        tokens = np.frombuffer(mmap.mmap(os.open("tokens.bin", os.O_RDONLY), 0, prot=mmap.PROT_READ), "uint16")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for iteration in range(9):
            step(model, optimizer, X + int(tokens[iteration]), Y)
        report(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000)
    """
    launch = script(source).run()
    assert launch.one(events.SnapshotSaved)
    assert launch.result == "RESULT [True]"


def test_hot_loops_run_without_torchward(script):
    source = """
        import functools
        def arithmetic():
            for n in range(9):
                abs(n)
        call = functools.partial(abs, 1)
        def calling():
            for n in range(3):
                call()
        for repeat in range(2000):
            calling()
        hooks = lambda function: [globals()[name] for name in function.__code__.co_names if "torchward" in name]
        print(hooks(arithmetic), hooks(calling))
    """
    launch = script(source).run(patch={"loops.driver._HOT_SECONDS_PER_ITERATION": 1.0})
    assert launch.output == "[] [<built-in function iter>]\n"


def test_following_a_loop_keeps_no_object_alive(script):
    source = """
        import weakref
        def main():
            early = torch.ones(9)
            references = [weakref.ref(early)]
            for epoch in range(3):
                late = torch.ones(9)
                references.append(weakref.ref(late))
                for n in range(9):
                    step(model, optimizer, X, Y)
                early = late = None
                report(epoch, [each() for each in references]) if epoch == 2 or references[-1]() is not None else 0
        main()
    """
    assert script(source).run().result == "RESULT [2, [None, None, None, None]]"
