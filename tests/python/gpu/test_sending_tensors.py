"""PyTorch's tensors between processes, by PyTorch's rules."""

import base64
import contextlib
import io
import json
import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import millpond
from support import MIB, program
from support.peers import Peer, ctrl_c_after, eventually, shared_bytes

TOOLS = """
    import pickle, torch
    from multiprocessing.reduction import ForkingPickler
    def filled(size, value): return torch.full((size,), value, dtype=torch.uint8, device="cuda")
    def dumps(thing): return bytes(ForkingPickler.dumps(thing))
    def values(tensor): return tensor.min().item(), tensor.max().item()
    None
"""
INSTALL = {
    "millpond": "millpond.install()\nNone",
    "stock": "None",
    "fallback": """
        from millpond.libraries.torch import shim_build
        shim_build.KNOWN_MINORS = ()
        millpond.install()
        None
    """,
}
# What PyTorch's allocator does to open pages. It needs the right to trace the sender.
TAKES_DESCRIPTORS = "ctypes.CDLL(None).syscall(438, os.pidfd_open(pid), 2, 0) >= 0"


@contextlib.contextmanager
def process(kind, **environment):
    with Peer(**environment) as peer:
        peer(INSTALL[kind])
        peer(TOOLS)
        if kind == "stock" and not peer(TAKES_DESCRIPTORS, pid=os.getpid()):
            pytest.skip("this machine denies pidfd_getfd")
        yield peer


@pytest.fixture(autouse=True)
def nothing_stays_shared():
    yield
    millpond.cancel_shares()  # The death of a receiver without millpond goes unnoticed.
    eventually(lambda: shared_bytes(0) == 0)


@pytest.fixture(params=INSTALL)
def receiver(request):
    with process(request.param) as peer:
        peer.kind = request.param
        yield peer


@pytest.fixture
def ours():
    with process("millpond") as peer:
        yield peer


def filled(size, value):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def dumps(thing):
    return bytes(ForkingPickler.dumps(thing))


def live_bytes():
    return millpond.stats(0).live_bytes


@pytest.mark.exclusive
def test_a_tensor_on_a_fitted_page_is_sent_and_paused(receiver, fresh_pool):
    torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda")
    millpond.trim()  # The job has freed nothing since.
    before = millpond.stats(0).pages_mapped
    tensor = torch.empty(2047 * MIB, dtype=torch.uint8, device="cuda")
    assert millpond.stats(0).pages_mapped - before == 1
    tensor.fill_(3)
    millpond.pause(), millpond.resume()
    assert receiver("values(t)", t=tensor) == (3, 3)


def test_both_sides_see_one_memory_after_the_senders_writes(receiver):
    side, tensor = torch.cuda.Stream(), torch.zeros(4, 1000, device="cuda")
    assert receiver("t.sum().item()", t=tensor) == 0
    assert (receiver("torch.cuda.get_allocator_backend()") == "native") == (
        receiver.kind == "stock"
    )
    if receiver.kind == "stock":
        receiver("del t\nNone")  # PyTorch does not wait again for a storage that it has.
    with torch.cuda.stream(side):
        millpond.sleep(0.3)
        tensor.fill_(1)
        parts = {"row": tensor[1], "empty": tensor.new_empty(0), "t": torch.nn.Parameter(tensor)}
        found = receiver("row.sum().item(), empty.numel(), t.requires_grad", **parts)
    assert found == (1000, 0, True)
    assert receiver("row.untyped_storage()._cdata == t.untyped_storage()._cdata")
    receiver("row.add_(1).sum().item()")
    assert tensor.sum().item() == 5000
    assert receiver("mine = torch.ones(3, device='cuda')\nmine").tolist() == [1, 1, 1]
    receiver("del t, row\nNone")
    eventually(lambda: shared_bytes(0) == 0)


def test_one_pickle_opens_again_and_again_in_several_receivers(receiver, ours):
    tensor = filled(32 * MIB, 9)
    data = dumps(tensor)
    for peer in (receiver, ours, receiver, ours):
        assert peer("values(pickle.loads(data))", data=data) == (9, 9)
    assert pickle.loads(data).data_ptr() == tensor.data_ptr()


def test_the_pickle_names_only_pytorch():
    class OnlyTorch(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith(("torch", "builtins", "collections")), f"{module}.{name}"
            return super().find_class(module, name)

    assert OnlyTorch(io.BytesIO(dumps(filled(MIB, 3)))).load().max().item() == 3


def test_the_fields_may_travel_as_json(receiver):
    tensor = filled(3 * MIB, 6)
    fields = tensor.untyped_storage()._share_cuda_()
    text = json.dumps(fields, default=lambda data: base64.b64encode(data).decode())
    source = """
        import base64, json
        fields = [base64.b64decode(f) if isinstance(f, str) else f for f in json.loads(text)]
        torch.cuda.init()
        storage = torch.UntypedStorage._new_shared_cuda(*fields)
        storage.nbytes(), values(torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage))
    """
    assert receiver(source, text=text) == (3 * MIB, (6, 6))


def test_every_kind_of_pool_memory_arrives(receiver):
    pieces = [filled(16 * MIB, 0) for _ in range(12)]
    del pieces[::2]
    millpond.set_limit(millpond.stats(0).held_bytes, 0)
    stitched = torch.empty(10 * MIB, dtype=torch.int64, device="cuda")
    millpond.set_limit(None, 0)
    torch.arange(10 * MIB, out=stitched)
    pool, graph, x = torch.cuda.MemPool(), torch.cuda.CUDAGraph(), torch.ones(MIB, device="cuda")
    with torch.cuda.use_mem_pool(pool):
        private = torch.arange(MIB, device="cuda")
    with torch.cuda.graph(graph):
        captured = x + 2
    graph.replay()
    grid = torch.arange(24.0, device="cuda").reshape(2, 3, 4)
    other_librarys = millpond.convert(millpond.empty(100, "int32", device=0), "torch").fill_(5)
    tensors = [stitched, stitched[3 * MIB + 1 :: 1001], private, captured, other_librarys]
    tensors += [grid.permute(2, 0, 1)[1:], grid[1, 2, 3], grid[:0], grid.view(torch.int32)]
    tensors.append(torch.from_dlpack(other_librarys[:10]))
    found = receiver("[(t.shape, t.stride(), t.double().sum().item()) for t in ts]", ts=tensors)
    assert found == [(t.shape, t.stride(), t.double().sum().item()) for t in tensors]
    receiver("ts.clear()")


@pytest.mark.parametrize("how", ["del", "resize"])
def test_what_the_sender_frees_is_reused_only_after_the_receivers_drop(receiver, how):
    before = live_bytes()
    for value, size in enumerate([4 * MIB, 4 * MIB, 6 * MIB, 3 * MIB], 1):
        tensor = filled(size, value)
        data = dumps(tensor)
        if how == "resize":
            tensor.untyped_storage().resize_(0)
        else:
            del tensor
        filled(size, 99)
        source = "t = pickle.loads(data)\nt.numel(), values(t)"
        assert receiver(source, data=data) == (size, (value, value))
        filled(size, 99)
        assert receiver("values(t)") == (value, value)
        receiver("del t\nNone")
        if receiver.kind == "stock":
            torch.cuda.ipc_collect()
            assert live_bytes() <= before
        eventually(lambda: live_bytes() <= before)


def test_after_a_drop_the_sender_may_write_again(receiver):
    """A trainer refills one buffer each time the receiver says that it has dropped it."""
    buffer = filled(MIB, 1)
    receiver("copy = filled(1 << 20, 0)\ntorch.cuda._sleep(1)")
    receiver("torch.cuda._sleep(500_000_000)\ncopy.copy_(t)\ndel t\nNone", t=buffer)
    buffer.fill_(2)
    torch.cuda.synchronize()
    assert receiver("values(copy)") == (1, 1)


def test_a_tensor_of_another_allocator_goes_by_pytorchs_route(ours):
    source = f"""
        def take():
            segment, driver = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
            assert driver.cuMemAlloc_v2(ctypes.byref(segment), ctypes.c_size_t({64 * MIB})) == 0
            return segment.value
        calls = [ctypes.CFUNCTYPE(ctypes.c_void_p)(take), ctypes.CFUNCTYPE(None)(lambda: None)]
        filled(1, 0)
        addresses = [ctypes.cast(call, ctypes.c_void_p).value for call in calls]
        allocator = torch._C._cuda_customAllocator(*addresses)
        pool = torch.cuda.MemPool(allocator)
        with torch.cuda.use_mem_pool(pool): tensors = [filled(4 << 20, n) for n in (4, 5)]
        tensors
    """
    assert [(t.min().item(), t.max().item()) for t in ours(source)] == [(4, 4), (5, 5)]


@pytest.mark.parametrize(
    ("kind", "environment"),
    [
        ("millpond", {"MILLPOND": "backing=malloc"}),
        ("millpond", {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
        ("fallback", {}),
        ("stock", {}),
        ("stock", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    ],
)
def test_every_kind_of_sender_reaches_both_kinds_of_receiver(kind, environment):
    with process(kind, **environment) as sender, process("stock") as stock:
        data = sender("kept = [filled(n << 20, n) for n in (1, 3, 40)]\ndumps(kept)")
        for _ in range(2):
            assert stock("[values(t)[0] for t in pickle.loads(data)]", data=data) == [1, 3, 40]
            assert [t.min().item() for t in pickle.loads(data)] == [1, 3, 40]
        assert sender("filled(1000, 8)").sum().item() == 8000


def test_without_the_shim_a_stock_sender_is_refused_with_the_way_out():
    with process("stock") as sender, process("fallback") as receiver:
        data = sender("kept = filled(8, 1)\ndumps(kept)")
        with pytest.raises(RuntimeError, match="millpond in the sender too"):
            receiver("pickle.loads(data)", data=data)


def test_a_received_tensor_must_be_cloned_to_be_sent_on(ours):
    with pytest.raises(RuntimeError, match="cloning before sending"):
        ours("dumps(t)", t=filled(8, 1))
    assert ours("t.clone()").tolist() == [1] * 8


def test_a_stopped_sender_is_waited_for_until_ctrl_c(ours):
    filled(1, 0)
    data = ours("dumps(filled(1 << 20, 7))")
    ours.stop()
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.5):
        pickle.loads(data)
    threading.Timer(4.5, ours.resume).start()
    tensor = pickle.loads(data)
    assert tensor.max().item() == 7
    ours.kill()
    assert tensor.min().item() == 7


def test_a_receivers_death_gives_the_memory_back(ours):
    before = live_bytes()
    ours("None", t=filled(8 * MIB, 1))
    assert live_bytes() > before + 4 * MIB
    ours.kill()
    eventually(lambda: live_bytes() <= before)


def test_empty_cache_takes_the_pages_from_the_receiver(ours):
    before = live_bytes()
    address = ours("address = t.data_ptr()\nvalues(t)\ndel t\naddress", t=filled(128 * MIB, 1))
    eventually(lambda: live_bytes() <= before)
    assert ours("is_mapped(middle, 0)", middle=address + 64 * MIB)
    torch.cuda.empty_cache()
    assert not ours("is_mapped(middle, 0)")


def test_thousands_of_tensors_fit_under_1024_descriptors(receiver):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    with process("millpond") as sender:
        sender(limit), receiver(limit)
        data = sender("dumps([torch.full((1000,), n, device='cuda') for n in range(3000)])")
        found = receiver("torch.stack(pickle.loads(data))[:, -1].tolist()", data=data)
        assert found == list(range(3000))
        eventually(lambda: sender("shared_bytes(0)") == 0)


def test_more_pages_than_descriptors_reach_a_millpond_receiver(ours):
    ours("import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    tensors = ours("[filled(1 << 20, n % 251) for n in range(600)]")
    assert torch.stack([t[-1] for t in tensors]).tolist() == [n % 251 for n in range(600)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_queue_carries_a_side_streams_writes_to_a_worker(method, tmp_path):
    (tmp_path / "worker.py").write_text(
        "def work(inbox, outbox):\n    while True: outbox.put(inbox.get().sum().item())\n"
    )
    program(f"""
        sys.path.append({str(tmp_path)!r})
        import millpond, torch, worker
        millpond.install()
        context = torch.multiprocessing.get_context({method!r})
        inbox, outbox = context.Queue(), context.Queue()
        context.Process(target=worker.work, args=(inbox, outbox), daemon=True).start()
        with torch.cuda.stream(torch.cuda.Stream()):
            for value in range(4):
                tensor = torch.zeros(1000, device="cuda")
                millpond.sleep(0.1)
                inbox.put(tensor.fill_(value))
                assert outbox.get(timeout=120) == 1000 * value
    """)
