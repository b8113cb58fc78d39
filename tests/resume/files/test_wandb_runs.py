import importlib.util
import json
import struct

import pytest

pytestmark = pytest.mark.skipif(importlib.util.find_spec("wandb") is None, reason="needs wandb")

BLOCK_BYTES, FILE_HEADER_BYTES, RECORD_HEADER = 32768, 7, struct.Struct("<IHB")


def rows_in(path):
    """Read the history from W&B's transaction log, which has LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), FILE_HEADER_BYTES, b""
    while offset + RECORD_HEADER.size <= len(data):
        if (room := -offset % BLOCK_BYTES) and room < RECORD_HEADER.size:
            offset += room
            continue
        _, length, kind = RECORD_HEADER.unpack_from(data, offset)
        offset += RECORD_HEADER.size + length
        payload += data[offset - length : offset]
        if kind in (1, 4) and offset <= len(data):
            record, payload = Record.FromString(payload), b""
            if record.HasField("history"):
                row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
                yield {"_step": record.history.step.num} | row


def test_an_offline_run_is_continued_with_every_row_once(job):
    job.write("""
        import wandb
        wandb.init(project="test", settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off"))
        for step in steps(12, lambda: wandb.log({"epoch": 0})):
            wandb.log({"lr": step}, commit=False)
            wandb.log({"loss": step, "padding": "x" * 200})
    """)
    job.environment = {
        "HOME": str(job.root),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DISABLE_GIT": "true",
        "DO_NOT_TRACK": "1",
        "OTEL_SDK_DISABLED": "true",
    }
    job.run(snapshot=4, kill=9)  # W&B loses the rows in its buffer.
    names = sorted(job.work.rglob("*")), (job.work / "wandb/latest-run").readlink()
    job.run(refuse=True)
    assert (sorted(job.work.rglob("*")), (job.work / "wandb/latest-run").readlink()) == names
    job.run()
    job.run()  # From the same snapshot, now that W&B has all rows.
    logs = sorted(job.work.glob("wandb/offline-run-*/*.wandb"))
    assert len(logs) == 3 and len({log.name for log in logs}) == 1
    rows = [(row["_step"], row.get("lr"), row.get("loss")) for log in logs for row in rows_in(log)]
    assert rows == [(0, None, None), *((step + 1, step, step) for step in range(12))]
