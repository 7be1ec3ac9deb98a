"""To the real driver's callers, a block of the pool answers as one from cudaMalloc does."""

import json
from pathlib import Path

from support import python
from support.machines import Machine

# docs/transports.md lists these.
DIFFERENCES = {
    "MAPPING_SIZE",
    "MAPPING_BASE_ADDR",
    "MEMORY_BLOCK_ID",
    "IS_HW_DECOMPRESS_CAPABLE",
}
PRELUDE = """
    import ctypes, os, torch
    from ctypes import byref, c_size_t
    from support.legacy_ipc import address_range, attribute, driver
    def filled(size): return torch.ones(size, dtype=torch.uint8, device="cuda")
"""


def test_every_answer_is_cuda_mallocs_but_for_the_listed_ones():
    found = json.loads(python(Path(__file__).parent / "programs/pointer_answers.py").stdout)
    plain, pooled = found["cudaMalloc"], found["pool"]
    for name in plain:
        print(f"{name}: {plain[name]} | {pooled[name]}")
    different = {name for name in plain if plain[name] != pooled[name]}
    assert {name.removesuffix(" in a list") for name in different} == DIFFERENCES


def test_a_tensor_has_a_context_and_takes_synchronous_memory_operations():
    source = """
    tensor, on = filled(64 * MIB), ctypes.c_int(1)
    driver().cuCtxGetCurrent(byref(current := c_size_t()))
    assert attribute(1, tensor.data_ptr()) == current.value
    assert driver().cuPointerSetAttribute(byref(on), 6, c_size_t(tensor.data_ptr())) == 0
    assert attribute(6, tensor.data_ptr()) == 1 == tensor.min().item()
    """
    Machine().assert_as_on_stock(PRELUDE + source)


def test_the_range_around_any_tensor_exports_as_a_dma_buf():
    source = """
    sizes = 40, 40, 5000, MIB, MIB, 1_200_000, 20_000_004, 3_000_000, 64 * MIB
    for tensor in [filled(size) for size in sizes]:
        base, size = address_range(tensor.data_ptr())
        assert base <= tensor.data_ptr() <= base + size - tensor.nbytes
        export = driver().cuMemGetHandleForAddressRange
        file, flags = ctypes.c_int(), c_size_t()
        assert export(byref(file), c_size_t(base), c_size_t(size), 1, flags) == 0, (base, size)
        os.close(file.value)
    """
    Machine().assert_as_on_stock(PRELUDE + source)


def test_a_server_that_has_shared_10_gib_under_1024_descriptors_has_850_clients():
    source = """
    import resource, torch.multiprocessing
    def receive():
        tensors = inbox.get()
        outbox.put([int(tensor[::MIB].max()) for tensor in tensors])
        inbox.get()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    context = torch.multiprocessing.get_context("fork")
    inbox, outbox = context.Queue(), context.Queue()
    (worker := context.Process(target=receive, daemon=True)).start()
    inbox.put(model := [filled(256 * MIB).fill_(value) for value in range(40)])
    try:
        assert outbox.get(timeout=60) == list(range(40))
        clients = [os.open(os.devnull, os.O_RDONLY) for _ in range(850)]
    finally:
        worker.kill()
    """
    Machine().assert_as_on_stock(PRELUDE + source)
