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
