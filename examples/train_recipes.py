"""Train a small Llama under each recipe and in bfloat16, and plot the losses together.

The text is Python's own documentation, which comes with the interpreter, and a token is a byte.
"""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
import transformers
from matplotlib.figure import Figure

import lowprec.torch as lpt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, SMOOTHING = 8, 64, 20
RECIPES: dict[str, lpt.Recipe | str | None] = {
    "bfloat16": None,
    **{name: name for name in ("fp8-blockwise", "fp8-current", "fp8-delayed", "mxfp8", "nvfp4")},
    "int4 weights": lpt.Recipe(None, "int4", None),
}
CONFIG = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    use_cache=False,
)


def train(recipe: lpt.Recipe | str | None, text: torch.Tensor, steps: int) -> list[float]:
    """Each run starts from the same float32 weights, and sees the same batches."""
    torch.manual_seed(0)
    starts = torch.randint(len(text) - LENGTH, (steps, BATCH, 1))
    model = transformers.LlamaForCausalLM(CONFIG).to(DEVICE)
    if recipe:
        lpt.swap_linear(model, recipe=recipe, skip="lm_head")
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)
    losses = []
    for start in starts:
        tokens = text[start + torch.arange(LENGTH)].to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def smoothed(losses: list[float]) -> list[float]:
    """At each step, the mean of the latest few."""
    return [statistics.mean(losses[: end + 1][-SMOOTHING:]) for end in range(len(losses))]


def plot(curves: dict[str, list[float]], path: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    whole, apart = figure.subplots(1, 2)
    for label, curve in curves.items():
        style = {"color": "black", "linestyle": ":", "zorder": 3} if label == "bfloat16" else {}
        whole.plot(curve, label=f"{label}: {curve[-1]:.3f}", **style)
        apart.plot([a - b for a, b in zip(curve, curves["bfloat16"], strict=True)], **style)
    whole.set(xlabel="step", ylabel="nats per byte", title=f"Loss, mean of {SMOOTHING} steps")
    apart.set(xlabel="step", ylabel="nats per byte", title="Loss above bfloat16's")
    whole.legend(title="final loss")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", default="recipes.png")
    arguments = parser.parse_args()

    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    curves = {}
    for label, recipe in RECIPES.items():
        curves[label] = curve = smoothed(train(recipe, text, arguments.steps))
        print(f"{label}: loss from {curve[0]:.3f} to {curve[-1]:.3f}", flush=True)
    plot(curves, arguments.plot)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
