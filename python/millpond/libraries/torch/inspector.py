"""What PyTorch adds to reports and recordings: blocks' roles, and sites for the backward pass."""

import collections
import contextlib
import ctypes
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import _native
from ...base.roles import REST, ROLES, family
from ...base.sizes import in_units
from ...interop.monkeypatch import Function, wraps
from ...memory.inspectors import Demand
from . import roles
from .roles import Block, Label
from .wrapping import uncompiled

_MOST_MODULES = 6
_LONGEST_NAME = 60

_is_converting = ContextVar("is_converting", default=False)


class Inspector:
    """Without the shim, it can follow neither autograd nor the peak."""

    def __init__(self, shim: ctypes.CDLL | None) -> None:
        self._shim: Any = shim
        self._demand = Demand()
        self._finder = roles.Finder()
        self._hooks: contextlib.ExitStack | None = None
        self._follows_peaks = False
        self._numbers: dict[Label | None, int] = {None: 0}
        """Of the labels that the shim has been given."""

    def meet(self, demand: Demand) -> None:
        before, self._demand = self._demand, demand
        if self._shim is not None:
            if demand.wants_stacks != before.wants_stacks:
                hook = ctypes.c_void_p(_native.site_hook())
                self._shim.millpond_torch_follow_autograd(hook, demand.wants_stacks)
            if demand.wants_peaks and not self._follows_peaks:
                self._shim.millpond_torch_follow_peaks()
                self._follows_peaks = True
        if demand.is_recording != before.is_recording and _native.devices_in_use():
            self._note(self._finder.everywhere)
        is_wanted = demand.is_recording or self._follows_peaks
        if is_wanted and self._hooks is None:
            self._hooks = self._add_hooks()
        elif not is_wanted and self._hooks is not None:
            self._hooks.close()
            self._hooks = None

    def describe(self, device: int) -> list[str]:
        labels = self._note(self._finder.everywhere)
        live: collections.Counter[Label | None] = collections.Counter()
        live[None] = _live_bytes(device)
        for block, label in labels.items():
            if block.device == device:
                live[label] += block.size
                live[None] -= block.size if block.library == "torch" else 0
        lines = _split("PyTorch now:", live)
        if self._follows_peaks:
            lines = _split("PyTorch at its peak:", self._at_peak(device)) or lines
        elif lines and self._shim is not None:
            lines.append("`millpond run --report`, or a recording, splits the peak.")
        return lines + _on_host(device, labels)

    def _at_peak(self, device: int) -> dict[Label | None, int]:
        labels = list(self._numbers)
        sizes = (ctypes.c_uint64 * len(labels))()
        self._shim.millpond_torch_bytes_at_peak(device, sizes, ctypes.c_size_t(len(labels)))
        return dict(zip(labels, sizes, strict=True))

    def _add_hooks(self) -> contextlib.ExitStack:
        """A model may be gone by the end, so its blocks are noted when it gets or uses them."""

        @uncompiled
        def after_step(optimizer: Any, *_: object) -> None:
            self._note(lambda: self._finder.of_optimizer(optimizer))

        @uncompiled
        def on_parameter(module: Any, _name: str, parameter: Any) -> None:
            self._note(lambda: roles.of_parameter(parameter, module))

        def noting_the_model(original: Function) -> Function:
            def convert(module: Any, *args: Any, **kwargs: Any) -> Any:
                is_outermost, token = not _is_converting.get(), _is_converting.set(True)
                try:
                    result = original(module, *args, **kwargs)
                finally:
                    _is_converting.reset(token)
                if is_outermost and self._hooks is not None:
                    self._note(lambda: roles.of_model(module))
                return result

            return uncompiled(convert)

        hooks = contextlib.ExitStack()
        hooks.enter_context(register_optimizer_step_post_hook(after_step))
        hooks.enter_context(register_module_parameter_registration_hook(on_parameter))
        wraps(torch.nn.Module, "_apply")(noting_the_model)  # It serves `to`, `cuda` and `half`.
        hooks.callback(_unwrap_apply, torch.nn.Module._apply)
        return hooks

    def _note(self, find: Callable[[], dict[Block, Label]]) -> dict[Block, Label]:
        """A program's odd module or tensor may cost labels, but must not raise in its code."""
        labels: dict[Block, Label] = {}
        with contextlib.suppress(Exception):
            labels = find()
            for block, label in labels.items():
                _native.record_role(
                    block.address, label.role, label.module.encode(errors="replace")
                )
                if self._follows_peaks:
                    number = self._numbers.setdefault(label, len(self._numbers))
                    arguments = map(ctypes.c_size_t, (block.address, number))
                    self._shim.millpond_torch_label(block.device, *arguments)
        return labels


def _unwrap_apply(wrapper: Any) -> None:
    if torch.nn.Module._apply is wrapper:  # Or else the program has wrapped it in turn.
        torch.nn.Module._apply = wrapper.__wrapped__


def _live_bytes(device: int) -> int:
    size: int = _native.stats(device)["by_library"].get("torch", 0)
    return size


def _on_host(device: int, labels: Mapping[Block, Label]) -> list[str]:
    """No line unless some of the pool lies there."""
    rest = _native.stats(device)["spilled_bytes"]
    if rest == 0 or not labels:
        return []
    sizes = [0] * len(ROLES)
    for block, label in labels.items():
        if block.device == device:
            sizes[label.role] += _native.bytes_on_host(block.address)
    parts = zip([*ROLES.values(), REST], [*sizes, rest - sum(sizes)], strict=True)
    return ["On the host: " + ", ".join(f"{name} {in_units(size)}" for name, size in parts)]


def _split(title: str, sizes: Mapping[Label | None, int]) -> list[str]:
    """No lines if nothing has a role."""
    modules: dict[str, list[int]] = collections.defaultdict(lambda: [0] * len(ROLES))
    for label, size in sizes.items():
        if label is not None and size > 0:
            modules[family(label.module) or "not known"][label.role] += size
    if not modules:
        return []

    def row(amounts: list[int], name: str) -> str:
        text = "".join(letter if letter.isprintable() else "?" for letter in name)
        brief = text if len(text) <= _LONGEST_NAME else f"...{text[3 - _LONGEST_NAME :]}"
        return "".join(f"{in_units(amount):>13}" for amount in amounts) + f"  {brief}"

    def total(rows: list[tuple[str, list[int]]]) -> list[int]:
        return [sum(amounts[role] for _, amounts in rows) for role in range(len(ROLES))]

    ranked = sorted(modules.items(), key=lambda item: (-sum(item[1]), item[0]))
    totals = zip([*total(ranked), sizes[None]], [*ROLES.values(), REST], strict=True)
    if len(ranked) > _MOST_MODULES:
        others = ranked[_MOST_MODULES - 1 :]
        ranked[_MOST_MODULES - 1 :] = [(f"{len(others)} more", total(others))]
    return [
        title,
        *(row([size], name) for size, name in totals),
        "   parameters    gradients        state  by module",
        *(row(amounts, name) for name, amounts in ranked),
    ]
