from torchward.diagnosis.rank.observations import RunObservations
from torchward.diagnosis.reader import LogReader, diagnose
from torchward.findings import root_cause

FULL = "OSError: [Errno 28] No space left on device"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:9921"
GPU = "torch.OutOfMemoryError: CUDA out of memory."


def traceback(message, rank=None, function="<module>"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "fit.py", line 7, in {function}',
        "    step(batch)",
        '  File "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py", line 134, in forward',
        message,
    ]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in lines)


def training(steps):
    return "".join(f"step {step} loss 0.{step}\n" for step in range(steps))


def diagnosis_of(log):
    reader = LogReader("job.log")
    reader.feed(log.encode() if isinstance(log, str) else log)
    return reader.finish()


def answer(log):
    finding = root_cause(diagnosis_of(log).findings)
    return finding.cause if finding else "none"


def diagnosis_under_run(log, exit_code=1, **observed):
    reader = LogReader("stderr")
    reader.feed(log.encode())
    return diagnose([reader.close()], observed=RunObservations(exit_code, **observed))


def grades(findings):
    return [(finding.cause, finding.confidence, finding.severity) for finding in findings]
