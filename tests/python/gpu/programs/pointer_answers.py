"""Print what the driver answers to every question about a pointer, for each kind of memory.

Addresses, ids and contexts are given by what they are equal to, so that kinds can be compared.
"""

import ctypes
import json
import os
from ctypes import byref, c_size_t, c_uint64

import torch

import millpond

MIB = 1 << 20
ATTRIBUTES = """
    CONTEXT MEMORY_TYPE DEVICE_POINTER HOST_POINTER P2P_TOKENS SYNC_MEMOPS BUFFER_ID IS_MANAGED
    DEVICE_ORDINAL IS_LEGACY_CUDA_IPC_CAPABLE RANGE_START_ADDR RANGE_SIZE MAPPED
    ALLOWED_HANDLE_TYPES IS_GPU_DIRECT_RDMA_CAPABLE ACCESS_FLAGS MEMPOOL_HANDLE MAPPING_SIZE
    MAPPING_BASE_ADDR MEMORY_BLOCK_ID IS_HW_DECOMPRESS_CAPABLE
""".split()  # noqa: SIM905
millpond.install()
cuda = ctypes.CDLL("libcuda.so.1")


def failure(status):
    return f"error {status}" if status else None


def attribute(name, pointer):
    value = (c_uint64 * 2)()
    status = cuda.cuPointerGetAttribute(value, ATTRIBUTES.index(name) + 1, c_size_t(pointer))
    return failure(status) or value[0]


def attribute_in_a_list(name, pointer):
    value, which = (c_uint64 * 2)(), ctypes.c_int(ATTRIBUTES.index(name) + 1)
    values = ctypes.c_void_p(ctypes.addressof(value))
    status = cuda.cuPointerGetAttributes(1, byref(which), byref(values), c_size_t(pointer))
    return failure(status) or value[0]


def meaning(name, ask, begin, size):
    value = ask(name, last := begin + size - 1)
    if isinstance(value, str):
        return value
    cuda.cuCtxGetCurrent(byref(context := c_uint64()))
    known = {
        "CONTEXT": context.value,
        "DEVICE_POINTER": last,
        "RANGE_START_ADDR": begin,
        "RANGE_SIZE": size,
    }
    if name in known:
        return "as expected" if value == known[name] else value
    if name in ("BUFFER_ID", "MEMORY_BLOCK_ID", "MAPPING_BASE_ADDR", "P2P_TOKENS"):
        return "one for the block" if value == ask(name, begin) else "several"
    if name == "MAPPING_SIZE":
        return "covers the block" if value >= size else "a part"
    return value


def answers(begin, size):
    found = {name: meaning(name, attribute, begin, size) for name in ATTRIBUTES}
    found |= {
        f"{name} in a list": meaning(name, attribute_in_a_list, begin, size) for name in found
    }
    base, length, whole = c_size_t(), c_size_t(), (c_size_t(begin), c_size_t(size))
    status = cuda.cuMemGetAddressRange_v2(byref(base), byref(length), c_size_t(begin + size - 1))
    found["range"] = failure(status) or (base.value, length.value) == (begin, size)
    found["begins on a host page"] = begin % os.sysconf("SC_PAGESIZE") == 0
    found["IPC handle"] = cuda.cuIpcGetMemHandle(ctypes.create_string_buffer(64), whole[0])
    found["page handle"] = cuda.cuMemRetainAllocationHandle(byref(c_uint64()), whole[0])
    location = (ctypes.c_int * 2)(1, 0)
    found["access"] = failure(cuda.cuMemGetAccess(byref(c_uint64()), location, whole[0]))
    found["managed range"] = cuda.cuMemRangeGetAttribute(byref(c_uint64()), c_size_t(4), 1, *whole)
    status = cuda.cuMemGetHandleForAddressRange(
        byref(file := ctypes.c_int()), *whole, 1, c_uint64()
    )
    found["dma-buf"] = status or os.close(file.value)
    for wanted in 1, 0:
        status = cuda.cuPointerSetAttribute(byref(ctypes.c_int(wanted)), 6, whole[0])
        found[f"SYNC_MEMOPS set to {wanted}"] = failure(status) or attribute("SYNC_MEMOPS", begin)
    return found


SIZE = 40 * MIB
blocks = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (20_000_004, SIZE)]
plain = c_size_t()
assert cuda.cuMemAlloc_v2(byref(plain), c_size_t(SIZE)) == 0
kinds = {"cudaMalloc": plain.value, "pool": blocks[1].data_ptr()}
print(json.dumps({kind: answers(begin, SIZE) for kind, begin in kinds.items()}))
