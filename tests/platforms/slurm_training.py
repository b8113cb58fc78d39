"""A training job for the Slurm tests. It runs slowly until a file named `hurry` appears, and then finishes at once.

Its arguments are words that change it: `checkpoints`, `ddp`, `own-checkpoints`, `bug`, `hang` and `slow-steps`.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

STEPS = 1500


def train_step(model, step, words):
    torch.manual_seed(step)
    model.zero_grad()
    loss = (model(torch.randn(8, 4)) - 1).square().mean()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.001 * parameter.grad
    if step == 5 and "own-checkpoints" in words and dist.get_rank() == 0:
        torch.save(model.state_dict(), "model.pt")
    if step == 8:
        print("training", flush=True)
    if step == 20 and "bug" in words:
        raise KeyError("labels")
    if step == 20 and "hang" in words:
        time.sleep(3600)
    if not os.path.exists("hurry"):
        time.sleep(2 if "slow-steps" in words and step > 8 else 0.3)


def main(*words):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    if "ddp" in words:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    if "own-checkpoints" in words and os.path.exists("model.pt"):
        raise SystemExit("The set-up must find what it found the first time, on every node.")
    if "checkpoints" in words:
        import torchward

        with torchward.Checkpoints(f"ckpt{os.environ.get('SLURM_ARRAY_TASK_ID', '')}") as checkpoints:
            for step in checkpoints.steps({"model": model}, total=STEPS):
                train_step(model, step, words)
    else:
        for step in range(1, STEPS + 1):
            train_step(model, step, words)
    weights = torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()
    print(f"finished with {weights}", flush=True)
    if "ddp" in words:
        dist.barrier()
        os._exit(0)  # gloo can deadlock at exit.
    return weights


if __name__ == "__main__":
    main(*sys.argv[1:])
