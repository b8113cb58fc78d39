"""Find the end of an array that joblib wrote into the middle of a pickle (see `joblib.numpy_pickle`)."""

import math

from torchward.formats.errors import CannotJudge
from torchward.formats.pickle.objects import Node, as_dict, numpy_item_size
from torchward.formats.source import Source

_HAS_OBJECTS = 0x1  # NPY_ITEM_HASOBJECT, in a dtype's flags.
_MAX_DIMENSIONS = 64


def array_end(wrapper_state: object, source: Source, start: int) -> int | None:
    """Return where the array that starts at `start` ends. None for an array of objects, which is a pickle."""
    fields = as_dict(wrapper_state)
    match fields.get("dtype"), fields.get("shape"):
        case Node(recipe=(_, (str(code), *_)), states=((_, _, _, _, _, _, _, int(flags), *_),)), tuple(shape):
            if len(shape) > _MAX_DIMENSIONS or not all(type(length) is int and length >= 0 for length in shape):
                raise ValueError
            if flags & _HAS_OBJECTS or (item_size := numpy_item_size(code)) is None:
                return None
            if fields.get("numpy_array_alignment_bytes") is not None:  # Since joblib 1.2.
                start += 1 + int.from_bytes(source.read(start, 1), "little")
            return start + item_size * int(math.prod(shape))
    raise CannotJudge("has a joblib array of a kind that torchward does not know")
