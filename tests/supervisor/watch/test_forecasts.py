import sys

SAVE_TO_DATA2 = """
from torchward.supervisor.watch.disks import Disks
from torchward.supervisor.watch.forecasts import Forecaster
from torchward.supervisor.watch.saves import Save

disks, forecaster = Disks(), Forecaster()
disks.watch("data")
for step in range(1, 8):
    with open(f"data2/{step}.pt", "wb") as file:
        file.write(bytes(1 << 17))
    save = Save(file.name, 1 << 17, 60 * step, 60 * step + 1)
    for warning in forecaster.from_disks([(disks.watch("data2"), save)], disks.read(), 60 * step + 40):
        print(warning.summary)
"""


def test_a_disk_that_is_mounted_twice_is_named_by_the_mount_that_holds_the_checkpoints(mounts, tmp_path):
    mounts.tmpfs(tmp_path / "data", "size=1m")
    mounts.run("sh", "-c", "mkdir data2 && mount --bind data data2", cwd=tmp_path, check=True)
    result = mounts.run(sys.executable, "-c", SAVE_TO_DATA2, cwd=tmp_path)
    assert result.stdout.startswith(f"At this rate {tmp_path}/data2 is full after"), result.stderr


ANOTHER_WRITER = """
from torchward.findings import as_text
from torchward.supervisor.watch.disks import Disks
from torchward.supervisor.watch.forecasts import Forecaster
from torchward.supervisor.watch.saves import Save

disks, forecaster = Disks(), Forecaster()
for step in range(1, 7):
    for name in ("data/last.pt", f"data/other_{step}"):
        with open(name, "wb") as file:
            file.write(bytes(1 << 17))
    save = Save("data/last.pt", 1 << 17, 60 * step, 60 * step + 1)
    for warning in forecaster.from_disks([(disks.watch("data"), save)], disks.read(), 60 * step + 40):
        print(as_text(warning))
"""


def test_another_programs_bytes_are_not_taken_for_the_jobs_checkpoints(mounts, tmp_path):
    mounts.tmpfs(tmp_path / "data", "size=1m")
    said = mounts.run(sys.executable, "-c", ANOTHER_WRITER, cwd=tmp_path).stdout
    assert f"Find what else is writing to {tmp_path}/data" in said
    assert "older checkpoints" not in said and "took" not in said
