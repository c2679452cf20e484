"""Stand-ins for a GPU."""

import contextlib
import dataclasses
import itertools
import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tcsr_lib.system.speed import Speed


class OnlyMeta(TorchDispatchMode):
    """Also refuses the CPU scalars that the meta device lets through, and that a CUDA graph would
    freeze.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert all(x.is_meta for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)), (
            function
        )
        return function(*args, **kwargs or {})


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Recording(TorchDispatchMode):
    """Notes each ATen call, and what every storage held before a call first wrote to it."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.before = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arguments = function._schema.arguments
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a read from the device while capturing")
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in arguments if a.is_write or "running" in a.name]
        for storage in (tensor.untyped_storage() for tensor in tensors(written)):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = function(*args, **kwargs)
        if (
            function.namespace == "aten"
            and not function.is_view
            and torch.Tag.inplace_view not in function.tags
        ):
            # As they are shaped now.
            fixed = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
            self.calls.append((function, *fixed))
        return result


class Graph:
    """For torch.cuda.CUDAGraph.

    As there, capturing changes nothing, and a replay runs no Python of the program's.
    """

    replays = 0

    def __init__(self):
        self.calls = []

    @contextlib.contextmanager
    def capturing(self, stream):
        with torch.random.fork_rng(), Recording(self.calls) as recording:
            yield
        for storage, content in recording.before.values():
            storage.copy_(content)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, outputs in self.calls:
            for output, new in zip(
                tensors(outputs), tensors(function(*args, **kwargs)), strict=True
            ):
                if output.data_ptr() != new.data_ptr():
                    output.copy_(new)


def use_graphs(monkeypatch):
    """Have commands on the CPU go through the real `Captured`.

    Streams come from a rotating pool of 32.
    """
    choose = Speed.choose
    streams = itertools.cycle(range(32))
    monkeypatch.setattr(
        Speed, "choose", lambda cfg: dataclasses.replace(choose(cfg), captured=True)
    )
    monkeypatch.setattr(Graph, "replays", 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", Graph.capturing)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: next(streams))
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", bool)
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_get_capturable_supported_devices", lambda **_: ["cpu"]
    )


def on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


class Card(TorchFunctionMode):
    """Makes on the CPU what is asked for on "cuda", marks its storage, and refuses what a real card
    would.
    """

    MOVES = torch.Tensor.to, torch.Tensor.cpu
    CROSSING = (
        torch.Tensor.copy_,
        torch._has_compatible_shallow_copy_type,
        torch.Tensor.data.__set__,
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        if function == torch.Tensor.device.__get__:
            return torch.device("cuda" if on_card(args[0]) else "cpu")
        if function == torch.Tensor.is_cpu.__get__:
            return not on_card(args[0])
        if function is torch.Tensor.numpy and on_card(args[0]):
            raise RuntimeError("a tensor on the card cannot become an array")

        def is_device(x):
            return isinstance(x, torch.device) or isinstance(x, str) and x in ("cpu", "cuda")

        inputs = tensors((args, kwargs))
        devices = [x for x in (*args, kwargs.get("device")) if is_device(x)]
        card = (
            str(devices[0]) == "cuda"
            if devices
            else function is not torch.Tensor.cpu and any(map(on_card, inputs))
        )
        if function in (
            torch.Tensor.__getitem__,
            torch.Tensor.__setitem__,
        ):  # a card takes these from the host
            inputs = [] if on_card(args[0]) else tensors(args[:2])
        # The host's scalars mix with anything.
        places = {on_card(x) for x in inputs if x.dim() or on_card(x)}
        if len(places) > 1 and function not in self.CROSSING:
            raise RuntimeError(f"{function.__name__} mixes the card's tensors with the host's")

        args = ["cpu" if is_device(x) else x for x in args]
        result = function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))
        if function in self.MOVES and on_card(args[0]) != card:
            result = result.clone()
        for tensor in tensors(result) if card and function not in self.CROSSING else ():
            tensor.untyped_storage().on_card = True
        return result
