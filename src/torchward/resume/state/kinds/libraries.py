"""The globals of the installed libraries that the user's source imports.

Most of them are caches and handles that belong to one process. So only two sorts are saved: random number generators,
and plain data that the user's source names. Other numbers and lists are watched, so that a change can be reported.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from torchward.resume.loops import sources
from torchward.resume.state.kind import SCALARS, ObjectKind, Slots
from torchward.resume.state.kinds.objects import own_dict

# Objects of these packages report on training or connect it to the machine. They are not its state.
EXTERNAL_PACKAGES = (
    *("torchward", "wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "neptune", "clearml", "aim", "visdom"),
    *("trackio", "swanlab", "dvclive", "loguru", "structlog", "absl", "rich", "matplotlib", "seaborn", "plotly"),
    *("IPython", "click", "typer", "fsspec", "botocore", "boto3", "requests", "urllib3", "httpx", "psutil", "pyarrow"),
    *("h5py", "filelock", "triton", "cv2", "imageio", "pygame", "tokenizers", "sentencepiece", "tiktoken", "regex"),
    *("jinja2", "torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops", "torch._C", "torch.fx"),
    *("torch.autograd", "torch.profiler", "torch.utils.tensorboard", "torch.cuda.streams", "torch.cuda.graphs"),
    *("torch.futures", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh", "torch.multiprocessing"),
    *("torch.distributed.fsdp._fully_shard", "torch.distributed._composable", "torch.distributed.tensor"),
    "torch.distributed._tensor",
)
# These are large, and keep their training state in objects. Only what a script puts on the package itself is saved.
_NOT_SEARCHED = frozenset(
    {"builtins", "torch", "numpy", "scipy", "pandas", "sklearn", "sympy", "tqdm", "PIL", "tensorflow", "jax", "numba"}
    | {"transformers", "datasets", "huggingface_hub", "accelerate", "lightning", "pytorch_lightning"}
)
_DATA = frozenset({list, dict, set, deque, torch.Tensor}) | SCALARS


class LibraryGlobals:
    """Where libraries hold state, as found when a training loop begins. Each place is an owner and an attribute."""

    def __init__(self) -> None:
        self.saved: dict[str, tuple[Any, str]] = {}
        self._watched: dict[str, tuple[Any, str, float]] = {}
        self._figures: dict[int, int] = {}

    def find(self) -> None:
        self.saved, self._watched = {}, {}
        named = sources.names()
        for path, owner, is_named in _owners(named):
            for name, value in list(_variables(owner).items()):
                if type(name) is not str or name.startswith("__"):
                    continue
                if _is_generator(value) or (is_named and name in named and _is_data(value)):
                    self.saved[f"{path}.{name}"] = owner, name
                elif path not in _NOT_SEARCHED and (size := _size(value)) is not None:
                    self._watched[f"{path}.{name}"] = owner, name, size
        self._figures = _count_artists()

    def changed(self) -> list[str]:
        """Return what the loop has changed and a snapshot does not hold, in words."""
        earlier, self._figures = self._figures, _count_artists()
        names = ["a matplotlib figure"] * any(count > earlier.get(key, count) for key, count in self._figures.items())
        return names + [
            f"{path} (a library's variable)"
            for path, (owner, name, size) in self._watched.items()
            if _size(_variables(owner).get(name)) != size
        ]


GLOBALS = LibraryGlobals()


class LibrariesKind(ObjectKind):
    def slots(self, value: LibraryGlobals) -> Slots:
        found = {path: _variables(owner).get(name, ...) for path, (owner, name) in value.saved.items()}
        return {path: each for path, each in found.items() if _is_generator(each) or _is_data(each)}

    def fill(self, value: LibraryGlobals, slots: Slots) -> None:
        for path in slots.keys() & value.saved.keys():
            owner, name = value.saved[path]
            if _variables(owner).get(name) is not slots[path]:
                setattr(owner, name, slots[path])


def _owners(named: set[str]) -> Iterator[tuple[str, Any, bool]]:
    """Yield each module and class with its path, and whether the user's source names it."""
    parts = {part for name in named for part in name.split(".")}
    packages = {name.partition(".")[0] for name in named if name in sys.modules}
    packages -= {*EXTERNAL_PACKAGES, *sys.stdlib_module_names - {"builtins"}, "__main__", "__mp_main__"}
    for path, module in list(sys.modules.items()):
        if (package := path.partition(".")[0]) not in packages or sources.is_users_module(path):
            continue
        if package not in _NOT_SEARCHED or path == package:
            yield path, module, path.rpartition(".")[2] in parts
        if package not in _NOT_SEARCHED:
            for name, value in list(own_dict(module).items()):
                if issubclass(type(value), type) and vars(value).get("__module__") == path:
                    yield f"{path}.{name}", value, name in parts


def _variables(owner: Any) -> Any:
    return vars(owner) if issubclass(type(owner), type) else own_dict(owner)  # `vars` would load a lazy module.


def _is_data(value: Any) -> bool:
    return type(value) in _DATA or type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    return type(value) in (random.Random, torch.Generator, *((numpy.RandomState, numpy.Generator) if numpy else ()))


def _size(value: Any) -> float | None:
    if type(value) in (list, deque):
        return len(value)
    return value if type(value) in (int, float) and value == value else None


def _count_artists() -> dict[int, int]:
    """Return how much is drawn on each of pyplot's open figures."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    figures = [each.canvas.figure for each in registry.get_all_fig_managers()] if registry else []
    return {id(figure): sum(len(axes.get_children()) for axes in figure.axes) for figure in figures}
