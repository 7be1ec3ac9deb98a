"""Print what a program can see of the PyTorch functions that `install()` wraps."""

import inspect
import json
import pickle
import sys
import warnings

import torch
from torch._dynamo.utils import counters

import millpond

millpond.install()
DEVICE = sys.argv[1]
seen = {}


def note(name, function, *args, **kwargs):
    try:
        seen[name] = repr(function(*args, **kwargs)).partition(" at 0x")[0]
    except Exception as error:
        seen[name] = f"{type(error).__name__}: {error}".removesuffix(": use resolve_conj()")


def tensor(**options):
    return torch.empty(4, device=DEVICE, **options)


def note_attributes():
    functions = {
        "__dlpack__": torch.Tensor.__dlpack__,
        "to_dlpack": torch.to_dlpack,
        "_from_dlpack": torch._C._from_dlpack,
        "__new__": torch.cuda.Stream.__new__,
        "setStream": torch._C._cuda_setStream,
        "changeCurrentAllocator": torch._C._cuda_changeCurrentAllocator,
        "__enter__": torch.Stream.__enter__,
        "helper": torch.distributed.distributed_c10d._new_process_group_helper,
    }
    for name, function in functions.items():
        note(f"{name} pickles", lambda f=function: pickle.loads(pickle.dumps(f)) is f)
        note(f"{name} doc", inspect.getdoc, function)
        note(f"{name} is builtin", inspect.isbuiltin, function)
    for name in ("__dlpack__", "__new__", "helper"):
        note(f"{name} signature", inspect.signature, functions[name])
    note("one to_dlpack", lambda: torch.to_dlpack is torch.utils.dlpack.to_dlpack)
    note("does not bind", type("Holder", (), {"export": torch.to_dlpack})().export, tensor())
    note("interface doc", inspect.getdoc, torch.Tensor.__cuda_array_interface__)
    note("overridable", lambda: torch.overrides.resolve_name(torch.Tensor.__dlpack__))


def note_calls():
    for stream in (None, -1, 1, "one", 1.0, True):
        note(f"stream={stream!r}", tensor().__dlpack__, stream=stream)
    note("positional stream", tensor().__dlpack__, None)
    note("unknown option", tensor().__dlpack__, other=1)
    note("versioned", tensor().__dlpack__, max_version=(1, 0))
    note("conjugate", tensor(dtype=torch.complex64).conj().__dlpack__)
    note("requires grad", tensor(requires_grad=True).__dlpack__)
    note("by keyword", torch.to_dlpack, data=tensor())
    note("no tensor", torch.to_dlpack, 3)
    note("no argument", torch.to_dlpack)
    note("no capsule", torch.from_dlpack, 3)
    note("no argument to import", torch._C._from_dlpack)
    note("interface", lambda: {**tensor().__cuda_array_interface__, "data": None})
    if DEVICE == "cuda":
        note("subclass", lambda: type(type("Own", (torch.cuda.Stream,), {})(priority=-1)).__name__)
        note("positional device", lambda: torch.cuda.Stream(0, -1).device)
        note("bad stream option", torch.cuda.Stream, other=1)


def note_overrides():
    heard = []

    def hear(function, args, kwargs):
        heard.append((torch.overrides.resolve_name(function), kwargs))

    class Listener(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            hear(function, args, kwargs)
            return super().__torch_function__(function, types, args, kwargs)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            hear(function, args, kwargs)
            return function(*args, **(kwargs or {}))

    def use(value):
        heard.clear()
        value.__dlpack__(stream=None)
        torch.to_dlpack(value)
        hasattr(value, "__cuda_array_interface__")
        return list(heard)

    plain = tensor()
    note("subclass hears", use, plain.as_subclass(Listener))
    with Mode():
        note("mode hears", use, plain)


def note_compilation():
    """The functions do no arithmetic, since a simulated GPU has none."""

    def by_capsule(x):
        return torch.from_dlpack(torch.to_dlpack(x.view(2, 2))).view(4)

    def by_protocol(x):
        return torch.from_dlpack(x.view(2, 2)).view(4)

    def by_interface(x):
        return x.view(2, 2), hasattr(x, "__cuda_array_interface__")

    def reads_interface(x):
        return x.view(x.__cuda_array_interface__["shape"])

    def in_stream(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return x.view(2, 2)

    def in_generic_stream(x):
        with torch.Stream(DEVICE):
            return x.view(2, 2)

    def sets_stream(x):
        torch.cuda.set_stream(torch.cuda.current_stream())
        torch._dynamo.graph_break()
        torch.accelerator.set_stream(torch.accelerator.current_stream())
        return x.view(2, 2)

    def compiled(function):
        torch._dynamo.reset()
        counters.clear()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            torch.compile(function, backend="eager")(tensor())
        breaks = sum(counters["graph_break"].values())
        return len(said), breaks, counters["stats"]["unique_graphs"]

    functions = [by_capsule, by_protocol, by_interface]
    if DEVICE == "cuda":
        functions += [reads_interface, in_stream, in_generic_stream, sets_stream]
    for function in functions:
        note(f"compiled {function.__name__}", compiled, function)


note_attributes()
note_calls()
note_overrides()
note_compilation()
print(json.dumps(seen))
