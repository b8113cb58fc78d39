"""Three gloo ranks that train together. They are forked from one process, so that torch is imported once."""

import textwrap

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

_SCRIPT = """
import threading, torch, torch.distributed as dist

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return {steps}

    def __getitem__(self, step):
        rank = dist.get_rank()
        {loading}
        return torch.ones(8)

def train(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), world_size=3, rank=rank)
    model = torch.nn.Linear(8, 1)
    if {ddp}:
        model = torch.nn.parallel.DistributedDataParallel(model)
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples())):
{body}
        model(batch).sum().backward()
        if not {ddp}:
            dist.all_reduce(model.weight.grad)

if __name__ == "__main__":
    if {ddp}:
        import torch._dynamo
    first, count = map(int, os.environ.get("LOCAL_RANKS", "0 3").split())
    torch.multiprocessing.start_processes(lambda index: train(first + index), nprocs=count, start_method="fork")
"""


def training(body="pass", *, loading="pass", steps=60, ddp=False):
    """Return a script in which `body` comes before each step, and `loading` before each sample.

    With `ddp`, it takes twice as long to start, because DDP imports dynamo.
    """
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    return _SCRIPT.format(body=body, loading=loading, steps=steps, ddp=ddp)


def place_of(jobs, text):
    """Return `job.py:LINE` of the script's line that has `text`."""
    lines = (jobs.folder / "job.py").read_text().splitlines()
    return f"job.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"
