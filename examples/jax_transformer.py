"""Train a small Flax transformer in FP8 on four devices, then pack, save and run it."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import lowprec as lp
import lowprec.jax as lpj

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

TEXT = np.frombuffer(b"the quick brown fox jumps over the lazy dog. " * 3, np.uint8).astype("int32")
WIDTH, LENGTH, BATCH = 64, 48, 8


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(128, WIDTH, rngs=rngs)
        self.places = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 128, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.places(jnp.arange(LENGTH))
        x += self.attention(jax.nn.standardize(x), mask=nnx.make_causal_mask(tokens))
        x += self.down(jax.nn.gelu(self.up(jax.nn.standardize(x))))
        return self.head(jax.nn.standardize(x))


@nnx.jit
def loss(model: Transformer, batch: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(
        model(batch[:, :-1]), batch[:, 1:]
    ).mean()


@nnx.jit
def step(model: Transformer, optimizer: nnx.Optimizer, batch: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss)(model, batch))


def named(model: Transformer) -> dict[str, nnx.Variable]:
    return {".".join(map(str, path)): own for path, own in nnx.to_flat_state(nnx.state(model))}


mesh, rng = jax.sharding.Mesh(jax.devices(), ("data",)), np.random.default_rng(0)
model = lpj.swap_linear(Transformer(nnx.Rngs(0)), "fp8-delayed", skip="head")
optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(0.01, 200)), wrt=nnx.Param)
for _ in range(200):
    windows = TEXT[rng.integers(0, 45, (BATCH, 1)) + np.arange(LENGTH + 1)]
    batch = jax.device_put(windows, jax.NamedSharding(mesh, P("data")))
    jax.block_until_ready(step(model, optimizer, batch) or model)
trained = loss(model, batch)

lpj.quantize_model(model, "int4-g32", skip="head", search=True)
served = lpj.quantize_model(Transformer(nnx.Rngs(1)), "int4-g32", skip="head")
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.safetensors")
    lp.save(path, {name: variable.get_value() for name, variable in named(model).items()})
    stored = lp.load(path, framework="jax")
for name, variable in named(served).items():
    variable.set_value(stored[name])
print(f"loss {trained:.3f} trained, and {loss(served, TEXT[None, : LENGTH + 1]):.3f} packed")

tokens, logits = np.where(np.arange(LENGTH) < 5, TEXT[:LENGTH], 0), nnx.jit(Transformer.__call__)
for place in range(5, LENGTH):
    tokens[place] = logits(served, tokens[None])[0, place - 1].argmax()
print(bytes(tokens.tolist()).decode())
