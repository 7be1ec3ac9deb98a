"""Finding the blocks of parameters, gradients and optimiser state, without a program's help.

It keeps no reference to a tensor, not even a weak one, which `swap_tensors` would refuse. It calls
no method that a program may have overridden.
"""

import contextlib
import itertools
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ... import _native

PARAMETER, GRADIENT, OPTIMIZER = range(3)
"""As in the C ABI. Of two roles of one block, the earlier counts."""

_FREE_SEARCH_SECONDS = 1.0
_SEARCH_SHARE = 0.01
_DEEPEST_STATE = 3


class Block(NamedTuple):
    device: int
    address: int
    size: int
    library: str


class Label(NamedTuple):
    role: int
    module: str


_Labelled = Iterator[tuple[Any, Label]]


class Finder:
    def __init__(self) -> None:
        self._homes: dict[int, tuple[weakref.ref[Any], str, str] | None] = {}
        """By a parameter's id: its module, its key there and that module's name, if it has one."""
        self._next_search = time.monotonic() - _FREE_SEARCH_SECONDS / _SEARCH_SHARE

    def everywhere(self) -> dict[Block, Label]:
        """Searches all of the process's objects."""
        began = time.monotonic()
        homes: dict[int, tuple[weakref.ref[Any], str, str] | None] = {}
        found: list[tuple[Any, Label]] = []
        for name, module in _named(_roots(_native.instances_of(torch.nn.Module))):
            for key, parameter in _members(module, "_parameters"):
                if id(parameter) not in homes:
                    homes[id(parameter)] = weakref.ref(module), key, name
                    found += _with_gradient(parameter, name)
        self._homes = homes
        for optimizer in _native.instances_of(torch.optim.Optimizer):
            for parameter in _parameters_of(optimizer):
                homes.setdefault(id(parameter), None)
            found += self._optimised_by(optimizer)
        self._next_search += (time.monotonic() - began) / _SEARCH_SHARE
        return _blocks(found)

    def of_optimizer(self, optimizer: Any) -> dict[Block, Label]:
        """New parameters call for a search, while searches take a small share of the job's time."""
        has_news = any(self._module_of(one) is None for one in _parameters_of(optimizer))
        if has_news and time.monotonic() >= self._next_search:
            return self.everywhere()
        return _blocks(self._optimised_by(optimizer))

    def _module_of(self, parameter: Any) -> str | None:
        """None if the last search did not see the parameter."""
        if (home := self._homes.get(id(parameter))) is None:
            return "" if id(parameter) in self._homes else None
        reference, key, name = home
        module = reference()
        is_there = (
            module is not None and dict(_members(module, "_parameters")).get(key) is parameter
        )
        return name if is_there else None

    def _optimised_by(self, optimizer: Any) -> _Labelled:
        states = {id(key): state for key, state in _members(optimizer, "state")}
        for parameter in _parameters_of(optimizer):
            module = self._module_of(parameter) or ""
            yield from _with_gradient(parameter, module)
            for tensor in _tensors_in(states.get(id(parameter)), _DEEPEST_STATE):
                yield tensor, Label(OPTIMIZER, module)


def of_model(model: Any) -> dict[Block, Label]:
    return _blocks(
        found
        for name, module in _named([model])
        for _, parameter in _members(module, "_parameters")
        for found in _with_gradient(parameter, name)
    )


def of_parameter(parameter: Any, module: Any) -> dict[Block, Label]:
    return _blocks(_with_gradient(parameter, type(module).__name__))


def _members(owner: Any, table: str) -> list[tuple[Any, Any]]:
    """A copy, since another thread may change the table. An object being made may lack it."""
    items = getattr(vars(owner).get(table), "items", list)
    return [(key, member) for key, member in list(items()) if member is not None]


def _parameters_of(optimizer: Any) -> list[Any]:
    groups = vars(optimizer).get("param_groups") or ()
    return [parameter for group in groups for parameter in group.get("params", ())]


def _roots(modules: list[Any]) -> list[Any]:
    """The largest first, so that a slice of a model's layers does not name them."""
    children = {id(child) for module in modules for _, child in _members(module, "_modules")}
    roots = [module for module in modules if id(module) not in children]
    return [*sorted(roots, key=lambda root: -len(list(_named([root])))), *modules]


def _named(roots: list[Any]) -> Iterator[tuple[str, Any]]:
    """Each module once, by its root's class and its path from there."""
    seen = set()
    pending = [(type(root).__name__, root) for root in reversed(roots)]
    while pending:
        name, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = reversed(_members(module, "_modules"))
            pending += ((f"{name}.{key}", child) for key, child in children)


def _with_gradient(parameter: Any, module: str) -> _Labelled:
    if not isinstance(parameter, torch.Tensor):
        return
    with torch._C.DisableTorchFunction():
        gradient = parameter.grad if parameter.is_leaf else None  # Others would warn.
    yield parameter, Label(PARAMETER, module)
    if gradient is not None:
        yield gradient, Label(GRADIENT, module)


def _tensors_in(state: Any, depth: int) -> Iterator[Any]:
    if isinstance(state, torch.Tensor):
        yield state
    elif depth > 0 and isinstance(state, dict | list | tuple):
        for part in list(state.values() if isinstance(state, dict) else state):
            yield from _tensors_in(part, depth - 1)


def _addresses(tensor: Any, has_host_pool: bool) -> Iterator[int]:
    if hasattr(type(tensor), "__tensor_flatten__"):  # A wrapper, such as a DTensor.
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _addresses(inner, has_host_pool)
    elif tensor.is_cuda or has_host_pool:
        with contextlib.suppress(RuntimeError):  # It has no storage, as a sparse tensor.
            yield torch._C._data_address(tensor)  # Unlike data_ptr, it never copies or warns.


def _blocks(found: Iterable[tuple[Any, Label]]) -> dict[Block, Label]:
    """A block that several modules share belongs to the one that contains them."""
    labels: dict[Block, Label] = {}
    has_host_pool = _native.HOST in _native.devices_in_use()
    with torch._C.DisableTorchFunction():
        for tensor, label in found:
            for address in _addresses(tensor, has_host_pool):
                if (facts := _native.find_block(address)) is None:
                    continue
                rival = labels.setdefault(block := Block(*facts), label)
                if label.role < rival.role:
                    labels[block] = label
                elif label.role == rival.role and label != rival:
                    labels[block] = Label(label.role, _container(label.module, rival.module))
    return labels


def _container(one: str, other: str) -> str:
    pairs = zip(one.split("."), other.split("."), strict=False)
    return ".".join(name for name, _ in itertools.takewhile(lambda two: two[0] == two[1], pairs))
