"""Quantization-aware training in JAX: fit a small network whose weights will be stored as MXFP4.

Run it with `python examples/jax_qat.py`. It prints the test loss of ordinary training, of those
weights once quantized, and of the same weights fine-tuned through `fake_quantize`.
"""

import jax
import jax.numpy as jnp

import lowprec as lp

FORMAT = "mxfp4"


def predict(weights, x):
    hidden, output = weights
    return jnp.tanh(x @ hidden.T) @ output.T


def loss(weights, x):
    return jnp.mean((predict(weights, x) - jnp.sin(x[:, :4] + x[:, 4:8] / 2)) ** 2)


def quantized_loss(weights, x):
    # The forward pass sees rounded weights; their gradient goes to the unrounded ones.
    return loss([lp.fake_quantize(w, FORMAT) for w in weights], x)


def train(objective, weights, key, steps, first_rate):
    def step(weights, rate_and_key):
        rate, key = rate_and_key
        gradients = jax.grad(objective)(weights, jax.random.normal(key, (128, 8)))
        return [w - rate * g for w, g in zip(weights, gradients, strict=True)], None

    schedule = jnp.linspace(first_rate, 0, steps), jax.random.split(key, steps)
    return jax.lax.scan(step, weights, schedule)[0]


def stored(weights):
    return [lp.quantize(w, FORMAT).dequantize() for w in weights]


def main():
    keys = jax.random.split(jax.random.key(0), 5)
    weights = [jax.random.normal(keys[0], (64, 8)) / 4, jax.random.normal(keys[1], (4, 64)) / 8]
    plain = train(loss, weights, keys[2], steps=1500, first_rate=0.5)
    aware = train(quantized_loss, plain, keys[3], steps=300, first_rate=0.05)

    x = jax.random.normal(keys[4], (4096, 8))
    print(f"float32 weights           {loss(plain, x):.4f}")
    print(f"quantized after training  {loss(stored(plain), x):.4f}")
    print(f"trained for quantization  {loss(stored(aware), x):.4f}")


if __name__ == "__main__":
    main()
