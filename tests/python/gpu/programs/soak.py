"""Four libraries, their streams and graphs share a tight pool: soak.py SECONDS.

Every buffer holds a value of its own. It is compared on the device, by any library and often behind
a delay, and dropped without waiting. So memory that is reused early shows as a wrong element.
"""

import collections
import json
import random
import sys
import time
from pathlib import Path

import cupy
import jax
import numpy
import torch

import millpond

millpond.install()
sys.path.append(str(Path(__file__).parents[2]))
from support import GIB, MIB, each_library  # noqa: E402
from support.each_library import cuda  # noqa: E402

LIMIT = 2 * GIB
MOST_LIVE = 0.9 * LIMIT
JAX_COUNTS = [3**power for power in range(4, 17)]  # It compiles anew for each shape.
Buffer = collections.namedtuple("Buffer", "array count value maker")


class Comparing:
    """`wrong` is not zero once `compare` has met another value."""

    def __init__(self):
        super().__init__()
        with self.scope():
            self.wrong = self.full(1, 0)

    def mismatches(self):
        if self.stream is not None:
            self.stream.synchronize()
        return int(self.wrong[0])


class Torch(Comparing, each_library.Torch):
    name = "torch"

    def compare(self, array, value):
        least, most = array.aminmax()
        self.wrong += (least != value) | (most != value)


class CuPy(Comparing, each_library.CuPy):
    name = "cupy"
    count = cupy.ElementwiseKernel(
        "float32 x, float32 value", "raw float32 wrong", "if (x != value) wrong[0] = 1", "count"
    )

    def compare(self, array, value):
        self.count(array, numpy.float32(value), self.wrong)


@cuda.jit
def _numba_compare(array, value, wrong):
    for index in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        if array[index] != value:
            wrong[0] = 1


class Numba(Comparing, each_library.Numba):
    name = "numba"

    def compare(self, array, value):
        _numba_compare[1024, 256, self.stream](array, float(value), self.wrong)


class Jax(Comparing, each_library.Jax):
    name = "jax"
    stream = None
    count = staticmethod(jax.jit(lambda array, value, wrong: wrong + (array != value).any()))

    def full(self, count, value):
        """XLA reports a refusal only when the array is used, and then at every use."""
        return super().full(count, value).block_until_ready()

    def compare(self, array, value):
        """A refused result is ready at once, so this meets the refusal without waiting."""
        wrong = self.count(array, float(value), self.wrong)
        self.wrong = wrong.block_until_ready() if wrong.is_ready() else wrong


class Graph:
    """Doubles its input through temporaries, which must stay its own between replays."""

    def __init__(self, count):
        self.user, self.graph = Torch(), torch.cuda.CUDAGraph()
        with self.user.scope():
            self.input = self.user.full(count, 0)
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.output = (self.input + 1) + (self.input - 1)

    def replay(self, value):
        with self.user.scope():
            self.input.fill_(value)
            self.graph.replay()
            self.user.compare(self.output, 2 * value)


class Soak:
    def __init__(self):
        self.random = random.Random(1)
        self.users = [kind() for kind in (Torch, Torch, Torch, CuPy, CuPy, Numba, Jax)]
        self.buffers, self.graphs = [], []
        self.totals = collections.Counter(wrong=0)

    def value(self):
        return self.random.randrange(1, 2**22)

    def make(self):
        maker, value = self.random.choice(self.users), self.value()
        count = int(2 ** self.random.uniform(4, 25.5))
        if maker.name == "jax" or self.random.random() < 0.2:
            count = self.random.choice(JAX_COUNTS)
        while self.buffers and sum(4 * one.count for one in self.buffers) + 4 * count > MOST_LIVE:
            self.drop()
        with maker.scope():
            self.buffers.append(Buffer(maker.full(count, value), count, value, maker))
        self.totals["made"] += 1

    def compare(self, buffer):
        readers = [one for one in self.users if one.name != "jax" or buffer.count in JAX_COUNTS]
        reader, array = self.random.choice(readers), buffer.array
        with reader.scope():
            if reader.name != buffer.maker.name:
                array = millpond.convert(array, reader.name)
            elif reader is not buffer.maker:
                millpond.wait_stream(reader.stream, buffer.maker.stream)
                millpond.record_stream(array, reader.stream)
            if reader.stream is not None and self.random.random() < 0.1:
                millpond.sleep(0.002, reader.stream)
            reader.compare(array, buffer.value)
        self.totals["compared"] += 1

    def read(self):
        if self.buffers:
            self.compare(self.random.choice(self.buffers))

    def drop(self):
        if self.buffers:
            index = self.random.randrange(len(self.buffers))
            self.compare(self.buffers[index])
            del self.buffers[index]
            self.totals["dropped"] += 1

    def replay(self):
        if self.graphs:
            self.random.choice(self.graphs).replay(self.value())
            self.totals["replays"] += 1

    def renew(self):
        """A new graph, and a new stream. It needs room, since a capture cannot wait for memory."""
        millpond.set_limit(LIMIT + 256 * MIB)
        if len(self.graphs) == 2:
            self.totals["wrong"] += self.graphs.pop(0).user.mismatches()
        self.graphs.append(Graph(self.random.randrange(1, 4 * MIB)))
        index = self.random.choice([n for n, one in enumerate(self.users) if one.name == "cupy"])
        self.totals["wrong"] += self.users[index].mismatches()
        self.users[index] = CuPy()
        self.totals["captures"] += 1
        self.relieve()

    def relieve(self):
        """Comparing may allocate too, so buffers go under a wider limit."""
        millpond.set_limit(LIMIT + 256 * MIB)
        for _ in range(len(self.buffers) // 8):
            self.drop()
        millpond.set_limit(LIMIT)

    def run(self, seconds):
        millpond.set_limit(LIMIT)
        weights = {self.make: 400, self.read: 300, self.drop: 200, self.replay: 99, self.renew: 1}
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            try:
                self.random.choices(list(weights), list(weights.values()))[0]()
            except Exception as error:  # Each library has its own type.
                if not any(
                    sign in repr(error) for sign in ("Tried to alloc", "RESOURCE_EXHAUSTED")
                ):
                    raise
                self.totals["refusals"] += 1
                self.relieve()
        millpond.set_limit(None)
        while self.buffers:
            self.drop()
        users = self.users + [graph.user for graph in self.graphs]
        self.totals["wrong"] += sum(user.mismatches() for user in users)


def main(seconds):
    for user in (Torch(), CuPy(), Numba(), Jax()):
        with user.scope():
            user.compare(user.full(81, 1), 2)
        assert user.mismatches() == 1, f"{user.name} cannot see a wrong value"
    soak = Soak()
    soak.run(seconds)
    stats = millpond.stats()
    waits = {"device waits": stats.device_waits, "host waits": stats.host_waits}
    print(json.dumps({**soak.totals, **waits}))
    return int(soak.totals["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))
