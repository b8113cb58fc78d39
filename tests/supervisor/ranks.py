"""Three gloo ranks that train with DDP. They are forked from one process, so that torch is imported once."""

import textwrap

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

_SCRIPT = """
import datetime, threading, torch, torch.distributed as dist

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return {steps}

    def __getitem__(self, step):
        rank = dist.get_rank()
        {loading}
        return torch.ones(8)

def train(rank):
    timeout = datetime.timedelta(seconds={timeout})
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), timeout, world_size=3, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples())):
{body}
        model(batch).sum().backward()

if __name__ == "__main__":
    import torch._dynamo
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
"""


def training(body="pass", *, loading="pass", steps=60, timeout=1800):
    """Return a script in which `body` comes before each step, and `loading` before each sample."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    return _SCRIPT.format(body=body, loading=loading, steps=steps, timeout=timeout)


def place_of(jobs, text):
    """Return `job.py:LINE` of the script's line that has `text`."""
    lines = (jobs.folder / "job.py").read_text().splitlines()
    return f"job.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"
