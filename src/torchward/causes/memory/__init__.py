"""Causes in memory, and in the limits on a process."""

from collections.abc import Iterator

from torchward.causes import Fix, Situation

_USUAL_GIB = 64


def more_memory(situation: Situation) -> Iterator[Fix]:
    """Yield the ways to get more RAM on the job's platform, then the ways to use less."""
    known = max(situation.needed or 0, situation.available or 0)
    gib = -(-2 * known // 2**30) or _USUAL_GIB
    example = "" if known else " For example:"
    if situation.on("slurm"):
        yield Fix(f"Ask Slurm for more memory.{example}", f"#SBATCH --mem={gib}G")
    elif situation.on("lsf"):
        yield Fix(f"Ask LSF for more memory.{example}", f'#BSUB -M {gib}GB -R "rusage[mem={gib}GB]"')
    elif situation.on("kubernetes"):
        yield Fix(f"Raise the container's memory limit.{example}", f"resources: {{limits: {{memory: {gib}Gi}}}}")
    elif situation.on("compose"):
        yield Fix("Raise the service's memory limit, and Docker Desktop's if you use it.", f"mem_limit: {gib}g")
    elif situation.on("docker"):
        yield Fix("Raise the container's limit, and Docker Desktop's if you use it.", f"docker run --memory={gib}g ...")
        yield Fix("With Compose, set it for the service.", f"mem_limit: {gib}g")
    elif situation.on("colab"):
        yield Fix("Choose a high-RAM runtime, under Runtime > Change runtime type.")
    yield Fix("Use fewer workers and smaller batches: each worker and each rank holds its own copy of the dataset.")
    yield Fix(
        "If it dies while loading weights, memory-map the file.", 'torch.load(path, map_location="cpu", mmap=True)'
    )
    yield Fix("If memory grows with each step, keep `loss.item()` rather than tensors in lists and totals.")
