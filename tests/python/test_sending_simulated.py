"""PyTorch's own pickling and allocator against millpond's sends, on simulated GPUs."""

import pytest

from millpond.libraries.torch import shim_build
from support.simulation import simulated

pytestmark = pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")

SOURCE = """
    import ctypes, multiprocessing, os, pickle, millpond, torch
    from multiprocessing.reduction import ForkingPickler
    from millpond.libraries.torch import shim_build
    from support import MIB
    from support.peers import eventually

    def install(kind):
        if kind == "fallback": shim_build.KNOWN_MINORS = ()
        if kind != "stock": millpond.install()

    def describe(tensors):
        return [(t.device, t.shape, t.storage_offset(), t.untyped_storage().nbytes(),
                 t.data_ptr() % (2 * MIB)) for t in tensors]

    def receive(pipe):
        install(os.environ["RECEIVER"])
        while True:
            tensors = pickle.loads(pipe.recv_bytes())
            found = describe(tensors)
            del tensors
            pipe.send(found)

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=receive, args=(theirs,), daemon=True).start()
    theirs.close()
    install(os.environ["SENDER"])
    def load_there(data):
        ours.send_bytes(data)
        return ours.recv()

    def make():
        large, small = torch.empty(10 * MIB, device="cuda"), torch.empty(9, device="cuda:1")
        return [large, large[5:], small, torch.empty(9, device="cuda:1"), large.new_empty(0)]

    kept = make()
    data = ForkingPickler.dumps(kept)
    assert b"millpond." not in bytes(data)
    for _ in range(2):
        assert load_there(data) == describe(kept)
    assert [t.data_ptr() for t in pickle.loads(data)] == [t.data_ptr() for t in kept]

    kept = make()
    data, expected = ForkingPickler.dumps(kept), describe(kept)
    del kept
    torch.cuda.ipc_collect()
    assert millpond.stats(0).live_bytes >= 40 * MIB
    assert load_there(data) == expected
    eventually(lambda: millpond.stats(0).live_bytes + millpond.stats(1).live_bytes == 0)
"""


@pytest.mark.parametrize(
    ("sender", "receiver"), [("shim", "shim"), ("shim", "stock"), ("fallback", "fallback")]
)
def test_a_pickle_loads_again_and_holds_its_memory(sender, receiver):
    simulated(SOURCE, SENDER=sender, RECEIVER=receiver)


@pytest.mark.parametrize(("hard_limit", "wanted"), [(1024, 930), (1100, 930), (4096, 1000)])
def test_sharing_leaves_a_program_its_descriptors(simulated, hard_limit, wanted):
    source = f"""
        import os, resource
        from millpond import _native
        from support.legacy_ipc import fork_receiver, handle_of, open_handle
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, {hard_limit}))
        there = fork_receiver()
        for _ in range(600):
            assert there(open_handle, handle_of(_native.allocate(0, MIB, 0, "job"))) > MIB
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range({wanted})]
    """
    simulated.run(source)
