"""Causes in memory, and in the limits on a process."""

from collections.abc import Iterator

from torchward.causes import Fix, Situation
from torchward.causes.situation import LIBRARIES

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
    if situation.on("deepspeed"):
        yield Fix(
            "If DeepSpeed offloads to the CPU, the optimizer's state is in RAM: about 16 bytes for each parameter. "
            'In its config, remove offload_optimizer and offload_param, or set their "device" to "nvme".'
        )
        yield Fix("If you must offload to the CPU, at least do not pin that memory.", '"pin_memory": false')
    if situation.on("compose"):
        yield Fix("Raise the service's memory limit, and Docker Desktop's if you use it.", f"mem_limit: {gib}g")
    elif situation.on("docker"):
        yield Fix(
            "If the container has a memory limit, raise it in `docker run` or Docker Desktop.", f"--memory={gib}g"
        )
    elif situation.on("sagemaker", "vertex"):
        yield Fix(f"Choose {'an instance_type' if situation.on('sagemaker') else 'a machine_type'} with more memory.")
    elif situation.on("colab"):
        yield Fix("Choose a high-RAM runtime, under Runtime > Change runtime type.")
    if situation.on("ray"):
        yield Fix("Give Ray's node more memory, or run fewer tasks and actors on it, by raising each one's num_cpus.")
    yield from less_memory(situation)
    if not situation.platforms - LIBRARIES:
        yield Fix("Or use a machine with more RAM, or add swap.")


def less_memory(situation: Situation) -> Iterator[Fix]:
    """Yield the ways to use less RAM, which depend on what the job was doing if the traceback shows that."""
    loading = situation.raised_in("torch/serialization.py")
    memory_map = f'torch.load({situation.path_in_python if loading else "path"}, map_location="cpu", mmap=True)'
    if loading:
        yield Fix("Memory-map the checkpoint instead of reading all of it.", memory_map)
    yield Fix("Use fewer workers and smaller batches: each worker and each rank holds its own copy of the dataset.")
    if not situation.trace:
        yield Fix("If it dies while loading weights, memory-map the file.", memory_map)
    yield Fix("If memory grows with each step, keep `loss.item()` rather than tensors in lists and totals.")
