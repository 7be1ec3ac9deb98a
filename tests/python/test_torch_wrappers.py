"""What `install()` wraps in PyTorch behaves as the original, for programs and torch.compile."""

import json

import pytest

from millpond.libraries.torch import shim_build
from support import PROJECT, program, python
from support.simulation import simulator


@pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
@pytest.mark.parametrize("place", ["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_program_sees_what_it_sees_on_stock(place):
    script = PROJECT / "tests/python/support/torch_behaviour.py"
    environment = {"LD_PRELOAD": simulator()} if place == "simulated" else {}
    device = "cpu" if place == "cpu" else "cuda"
    ours, stock = (
        json.loads(python(script, device, MILLPOND=setting, **environment).stdout)
        for setting in ("", "off")
    )
    assert ours == stock
    assert not [name for name in stock if "compiled" in name and "Error" in stock[name]]


@pytest.mark.parametrize("first", ["", "import torch._dynamo"])
def test_dynamo_does_not_trace_into_the_package(first):
    """`x` is used last, since Dynamo would not compile a rest of the function with no tensor."""
    program(f"""
        {first}
        import millpond, torch, warnings
        millpond.install()
        @torch.compile(backend="eager")
        def through_the_pool(x):
            return millpond.convert(millpond.asarray(x + 1), "torch") * 2 + x
        warnings.simplefilter("error", UserWarning)
        assert through_the_pool(torch.ones(2)).tolist() == [5, 5]
        assert sum(torch._dynamo.utils.counters["graph_break"].values()) == 2  # One for each call.
    """)


def test_a_pytorch_from_before_versioned_capsules_is_given_the_older_kind():
    program("""
        import numpy, torch
        read, given = torch._C._from_dlpack, []
        torch._C._from_dlpack = lambda capsule: given.append(repr(capsule)) or read(capsule)
        del torch._C._to_dlpack_versioned
        import millpond
        assert millpond.convert(numpy.ones(2), "torch").tolist() == [1, 1]
        assert len(given) == 1 and '"dltensor"' in given[0]
    """)


@pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
def test_a_tensors_array_interface_is_pytorchs_own(machine):
    source = """
        for dtype in torch.float32, torch.bool, torch.bfloat16:
            whole = torch.empty(4, 6, dtype=dtype, device="cuda")
            for tensor in (whole, whole[1:], whole.t(), whole[:0], whole[0, 0]):
                assert tensor.__cuda_array_interface__ == stock(tensor)
        assert not hasattr(torch.empty(4), "__cuda_array_interface__")
    """
    machine.run(source, before="import torch; stock = torch.Tensor.__cuda_array_interface__.fget")
