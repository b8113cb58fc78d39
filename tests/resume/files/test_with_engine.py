from torchward.record import events

LOCK = ".torchward-lock"
TRAINING = """
import csv, json, logging, shutil
shutil.rmtree("out", ignore_errors=True)
os.makedirs("out/checkpoints")
log = logging.getLogger("train")
log.addHandler(logging.FileHandler("out/train.log", "w"))
table = open("out/losses.csv", "w", newline="")
writer = csv.writer(table)
writer.writerow(["epoch", "loss"])
torch.save(model.state_dict(), "out/last.pt")
loader = DataLoader(data, batch_size=4, shuffle=True)
for epoch in range(5):
    log.warning("epoch %d", epoch)
    torch.save(model.state_dict(), "out/before_epoch.pt")
    for x, y in loader:
        writer.writerow([epoch, step(model, optimizer, x * float(os.environ.get("SCALE", 1)), y)])
    torch.save(model.state_dict(), "out/last.pt")
    shutil.copyfile("out/last.pt", f"out/checkpoints/{epoch}.pt")
    if epoch:
        os.remove(f"out/checkpoints/{epoch - 1}.pt")
    with open("results.jsonl", "a") as results:
        print(json.dumps({"epoch": epoch}), file=results)
table.close()
report(model)
"""


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and not {"__pycache__", LOCK} & {*path.parts}]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_a_script_that_is_stopped_refused_and_killed_leaves_the_files_of_an_unbroken_run(script):
    job = script(TRAINING)
    job.run(stop_at=11)
    before = contents(job.folder), contents(job.state)
    assert job.run(env={"SCALE": "2"}).all(events.ResumeRefused)
    assert contents(job.folder) == before[0]
    assert contents(job.state) == before[1]
    assert job.run(stop_at=14, signal="SIGKILL").one(events.Resumed).verdict == "exact"
    assert job.run().result == job.unbroken().result
    assert contents(job.folder) == contents(job.root / "unbroken")
