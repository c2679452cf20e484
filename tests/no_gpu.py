"""Stand-ins for a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class OnlyMeta(TorchDispatchMode):
    """Also refuses the CPU scalars that the meta device lets through, and that a CUDA graph would freeze."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert all(x.is_meta for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)), function
        return function(*args, **kwargs or {})
