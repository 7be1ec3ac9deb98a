"""The sites of PyTorch's backward pass, and the split of its memory by role.

The simulated GPUs compute nothing, but autograd runs on them, on its own threads, and allocates.
"""

import json
import re
import textwrap

import pytest

from millpond.traces.source import Trace
from millpond.traces.timeline import Timeline
from support import MIB

pytest.importorskip("torch")

PRELUDE = """
import sys, threading, warnings
import torch
from torch import nn

def empty(mib, **options):
    return torch.empty(mib * MIB // 4, device="cuda", **options)

class Layer(nn.Module):
    def __init__(self, mib):
        super().__init__()
        self.weight = nn.Parameter(empty(mib))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(2), Layer(2)])
        self.frozen = Layer(5).requires_grad_(False)

class Remembering(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None and not self.state[parameter]:
                self.state[parameter] = {"moments": [empty(1), empty(2)], "step": torch.zeros(())}

def train():
    net = Net()
    optimizer = Remembering(net.parameters())
    for activations in (20, 30):
        for layer in net.layers:
            (layer.weight * 2).backward(empty(2))
        empty(activations)
        optimizer.step()
        optimizer.zero_grad()
"""


def run(machine, source, **options):
    return machine.run(PRELUDE + textwrap.dedent(source), **options)


def events_of(path):
    with Trace(path).events() as events:
        return list(events)


def functions(event):
    return [line.partition(" (")[0] for line in event.stack.split("\n")]


def at_peak(path):
    sizes = {}
    for block in Timeline(events_of(path)).blocks_at_peak():
        sizes[block.role, block.module] = (
            sizes.get((block.role, block.module), 0) + block.size / MIB
        )
    return sizes


def test_blocks_of_a_backward_pass_have_the_site_of_their_forward_operation(machine, tmp_path):
    path = tmp_path / "r.csv"
    source = f"""
        from torch.utils.checkpoint import checkpoint

        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return torch.empty_like(x)

            @staticmethod
            def backward(context, gradient):
                return torch.empty_like(gradient)

        def scale(x): return x * 2
        def negate(x): return -x
        def in_place(x): return (x + 1).mul_(3)
        def custom(x): return Custom.apply(x)
        def recomputed(x): return x.sin().sin()
        def saving(x):
            return checkpoint(recomputed, x, use_reentrant=False, preserve_rng_state=False)
        def on_a_thread(function, x, results):
            thread = threading.Thread(target=lambda: results.append(function(x)))
            thread.start(), thread.join()

        earlier = scale(empty(9, requires_grad=True))
        with millpond.record({str(path)!r}, stacks=True):
            results = [earlier]
            for mib, function in enumerate([scale, in_place, custom, saving], 1):
                results.append(function(empty(mib, requires_grad=True)))
            # Each thread's sequence numbers start from 0.
            on_a_thread(scale, empty(5, requires_grad=True), results)
            on_a_thread(negate, empty(6, requires_grad=True), results)
            gradients = [torch.empty_like(result) for result in results]
            torch.autograd.backward(results, gradients)
            with torch.autograd.set_multithreading_enabled(False):
                negate(empty(7, requires_grad=True)).backward(empty(7))
            empty(8)
    """
    run(machine, source, may_fork=False)
    sites = {}
    for event in events_of(path):
        if "(<backward>:0)" in event.stack and "AccumulateGrad" not in event.stack:
            sites.setdefault(event.size // MIB, []).append(functions(event))
    assert sites[1] == [["MulBackward0", "scale", "<module>"]]
    assert sites[2] == [["MulBackward0", "in_place", "<module>"]]
    assert sites[3] == [["backward", "apply", "CustomBackward", "apply", "custom", "<module>"]]
    assert all("saving" in site and "SinBackward0" in site for site in sites[4])
    assert {site[0] for site in sites[4]} == {"recomputed", "SinBackward0"}
    assert [site[:2] for site in sites[5] + sites[6]] == [
        ["MulBackward0", "scale"],
        ["NegBackward0", "negate"],
    ]
    assert sites[7] == [["NegBackward0", "negate", "<module>"]]
    assert 8 not in sites
    assert sites[9] == [["MulBackward0"]]


def test_autograds_thread_allocates_while_another_keeps_the_gil(machine, tmp_path):
    """A call through PyDLL keeps the GIL. This one returns once the backward pass has allocated."""
    path = tmp_path / "r.csv"
    source = f"""
        import ctypes, pathlib
        from support import shared_library
        waiter = ctypes.PyDLL(shared_library('''
            #include <unistd.h>
            #include <fstream>
            #include <sstream>
            #include <string>
            extern "C" int wait_for(const char* path, const char* text) {{
              for (int attempt = 0; attempt < 2000; ++attempt, usleep(10000)) {{
                std::ostringstream content;
                content << std::ifstream(path).rdbuf();
                if (content.str().find(text) != std::string::npos) return 1;
              }}
              return 0;
            }}''', pathlib.Path({str(tmp_path)!r})))
        sys.setswitchinterval(1000)
        with millpond.record({str(path)!r}, stacks=True):
            result, gradient = -empty(1, requires_grad=True), empty(1)
            result.backward(gradient, retain_graph=True)  # For its imports and its threads.
            result = (result * 2).detach().requires_grad_() * 3
            entered = threading.Event()
            engine = torch.autograd.Variable._execution_engine
            def backward():
                entered.set()  # The GIL passes on only once the engine lets go of it.
                engine.run_backward((result,), (gradient,), False, False, (), True, True)
            thread = threading.Thread(target=backward)
            thread.start()
            entered.wait()
            assert waiter.wait_for({str(path).encode()!r}, b"MulBackward0 (<backward>:0)")
            thread.join()
    """
    run(machine, source)


def test_recording_changes_no_result_warning_or_error_and_leaves_no_hook(tmp_path, simulated):
    source = f"""
        import contextlib, copy, json, pickle
        from torch.nn.modules import module as modules
        from torch.optim import optimizer as optimizers

        class Spy(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                calls.append(function.__name__)
                return function(*args, **kwargs or {{}})

        def job():
            torch.manual_seed(1)
            net = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4)).double()
            lazy, on_gpu = nn.LazyLinear(3), Net()
            optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
            with Spy():
                net(torch.arange(9)).square().sum().backward()
                optimizer.step()
            torch.utils.swap_tensors(net[1].bias, nn.Parameter(net[1].bias.detach() + 1))
            pickle.dumps(copy.deepcopy(net))
            x = torch.zeros(1, requires_grad=True)
            (x.sqrt() * 0).backward()  # Anomaly mode would raise.
            (y := x.exp()).add_(1)
            with pytest.raises(RuntimeError) as error:
                y.backward()
            compiled = torch.compile(net[1], backend="eager", fullgraph=True)
            compiled(torch.ones(4, dtype=torch.double)).sum().backward()
            torch.compile(torch.optim.Adam(net[1].parameters()).step, backend="eager")()
            return [one.tolist() for one in net.parameters()], str(x.grad), str(error.value)

        def hooks():
            tables = [modules._global_parameter_registration_hooks]
            tables.append(optimizers._global_optimizer_post_hooks)
            return [*map(len, tables), hasattr(nn.Module._apply, "__wrapped__")]

        host_pool_in_use = millpond.empty(1, "uint8", "cpu")
        for scope in contextlib.nullcontext(), millpond.record({str(tmp_path / "r.csv")!r}, True):
            calls = []
            torch.compiler.reset()
            with warnings.catch_warnings(record=True) as caught, scope:
                warnings.simplefilter("always")
                result = job()
            said = [str(one.message) for one in caught if one.category is not DeprecationWarning]
            print(json.dumps([result, calls, said, hooks()]))
    """
    plain, recorded = map(json.loads, run(simulated, source).stdout.splitlines())
    assert recorded == plain
    assert plain[-1] == [0, 0, False]


def test_the_recording_and_the_report_at_exit_split_the_peak(machine, tmp_path):
    """The model is gone by then, and the gradients of the peak get their role only after it."""
    path = tmp_path / "r.csv"
    launch = f"""
        import os
        from millpond.startup import run_options
        os.environ.update(run_options.Launch(os.getpid(), True, {str(path)!r}).as_environment())
        run_options.start()
    """
    report = run(machine, "train()", before=launch, may_fork=False).stderr
    assert report[report.index("PyTorch at") :].splitlines() == [
        "PyTorch at its peak:",
        "     9.00 MiB  parameters",
        "     4.00 MiB  gradients",
        "     6.00 MiB  optimiser state",
        "    30.00 MiB  the rest",
        "   parameters    gradients        state  by module",
        "     4.00 MiB     4.00 MiB     6.00 MiB  Net.layers.*",
        "     5.00 MiB          0 B          0 B  Net.frozen",
    ]
    assert "peak 49.00 MiB" in report
    assert at_peak(path) == {
        ("parameter", "Net.frozen"): 5,
        ("", ""): 30,
        **{
            (role, f"Net.layers.{layer}"): size
            for role, size in [("parameter", 2), ("gradient", 2), ("optimizer", 3)]
            for layer in (0, 1)
        },
    }
    text = path.read_text()
    assert text.startswith("# millpond recording 2\n")
    assert len(re.findall(r"(?m)^optimizer,", text)) == 4  # Not again at each step.


def test_models_that_no_optimiser_knows_are_found(machine, tmp_path):
    source = f"""
        folder = {str(tmp_path)!r}
        def serve(convert):
            net = convert(Net())
            empty(20)
        with millpond.record(folder + "/made.csv"):
            serve(lambda net: net)
        with millpond.record(folder + "/converted.csv"):
            serve(nn.Module.cuda)
        net, activations = Net(), empty(7)
        with millpond.record(folder + "/before.csv"):
            del net

        net, flat = Net(), empty(3)
        net.layers[0].weight.data, net.layers[1].weight.data = flat[:10], flat[10:]
        net.frozen.weight.grad = empty(5)
        odd = type("Odd\\x1b[2J", (Layer,), {{}})(1)
        some_layers, half_made = net.layers[:1], nn.Linear.__new__(nn.Linear)
        millpond.report()
    """
    report = run(machine, source).stdout
    assert at_peak(tmp_path / "made.csv") == {("parameter", "Layer"): 9, ("", ""): 20}
    named = {("parameter", f"Net.{name}"): 2 for name in ("layers.0", "layers.1")}
    named["parameter", "Net.frozen"] = 5
    assert at_peak(tmp_path / "converted.csv") == {**named, ("", ""): 20}
    assert at_peak(tmp_path / "before.csv") == {**named, ("", ""): 7}
    assert report[report.index("PyTorch now") :].splitlines() == [
        "PyTorch now:",
        "     9.00 MiB  parameters",
        "     5.00 MiB  gradients",
        "          0 B  optimiser state",
        "     7.00 MiB  the rest",
        "   parameters    gradients        state  by module",
        "     5.00 MiB     5.00 MiB          0 B  Net.frozen",
        "     3.00 MiB          0 B          0 B  Net.layers",
        "     1.00 MiB          0 B          0 B  Odd?[2J",
        "`millpond run --report`, or a recording, splits the peak.",
    ]
