from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import certain, likely

_ASSERTION = r"[Aa]ssertion `([^`]{1,200}?)[`'] failed"
_MEANINGS = {
    r"n_classes|cur_target": "Keep each label from 0 to the number of classes minus 1, or equal to ignore_index.",
    r"srcSelectDimSize|gather kernel index": "An index is too large for its table. Check token ids against the "
    "embedding's size, and the length of sequences against the model's positions.",
    r"input_val|target_val|input >= 0": "Binary cross-entropy got a value outside 0 to 1, or NaN. Check the targets, "
    "and use BCEWithLogitsLoss.",
    r"probability tensor": "The model's output has NaN or inf. Try bfloat16 or float32 in place of float16.",
    r"out of bounds": "An index is outside its tensor. Check the labels, and the indices that select from tensors.",
}


def _details(situation: Situation) -> Iterator[str]:
    if check := situation.find(_ASSERTION):
        yield f"The kernel's own check was: {check}"
    yield "The traceback points at the wrong line unless CUDA_LAUNCH_BLOCKING was set: the GPU reports at a later call."


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield from [Fix(text) for pattern, text in _MEANINGS.items() if situation.find(pattern)][:1]
    variables = {"AMD_SERIALIZE_KERNEL": "3"} if situation.says("HIP", "HSA_") else {"CUDA_LAUNCH_BLOCKING": "1"}
    yield from situation.set_variables("To find the real line, run it again with each kernel awaited.", **variables)
    yield Fix("Or run the same batch on the CPU, whose error names the bad value.")
    if situation.on("notebook", "colab", "kaggle"):
        yield Fix("Restart the kernel. Until then, every CUDA call fails in the same way.")


CAUSE = Cause(
    id="device-assert",
    summary="A GPU kernel was given a value that it does not accept, usually an index out of range.",
    explanation="""A label, a token id or an index is out of range, or a probability is NaN. Kernels run asynchronously,
    so the error is raised by some later call, often as an error of cuBLAS, cuDNN or NCCL. The kernel's own message is
    printed separately, to standard error.""",
    signs=(
        certain(
            "device-side assert triggered",
            "thread: [#,#,#] Assertion",
            "Device-side assertion * failed",
            "cudaErrorAssert",
            "CUDA_ERROR_ASSERT",
            "srcIndex < srcSelectDimSize failed",
            "t < n_classes failed",
        ),
        likely("HSA_STATUS_ERROR_EXCEPTION", or_else=("gpu-fault",)),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.BREAKS_PROCESS,
)
