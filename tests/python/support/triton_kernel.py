"""A kernel whose tensor descriptor needs scratch memory."""

import triton
import triton.language as tl


@triton.jit
def double(source, target):
    reader = tl.make_tensor_descriptor(source, [32, 32], [32, 1], [32, 32])
    writer = tl.make_tensor_descriptor(target, [32, 32], [32, 1], [32, 32])
    writer.store([0, 0], 2 * reader.load([0, 0]))
