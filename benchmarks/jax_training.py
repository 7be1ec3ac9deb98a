"""A JAX training loop: a residual network of eight layers, with the host queueing every step."""

import time
from typing import Any

import jax
import jax.numpy as jnp

LAYERS, WIDTH, BATCH, STEPS, ROUNDS = 8, 1024, 2048, 300, 5


def loss(layers: list[Any], inputs: Any) -> Any:
    hidden = inputs
    for weights, bias in layers:
        hidden = hidden + jax.nn.gelu(hidden @ weights + bias)
    return jnp.mean(jnp.square(hidden))


@jax.jit
def step(layers: list[Any], key: Any) -> tuple[list[Any], Any]:
    key, batch_key = jax.random.split(key)
    gradients = jax.grad(loss)(layers, jax.random.normal(batch_key, (BATCH, WIDTH)))
    return jax.tree.map(lambda value, gradient: value - 1e-3 * gradient, layers, gradients), key


def measure() -> dict[str, float]:
    key = jax.random.key(0)
    keys = jax.random.split(key, LAYERS)
    layers = [(jax.random.normal(one, (WIDTH, WIDTH)) / WIDTH, jnp.zeros(WIDTH)) for one in keys]
    times = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        for _ in range(STEPS):
            layers, key = step(layers, key)
        jax.block_until_ready(layers)
        times.append((time.perf_counter() - start) / STEPS * 1e6)
    return {"step": min(times[1:]), "checksum": float(loss(layers, jnp.ones((1, WIDTH))))}
