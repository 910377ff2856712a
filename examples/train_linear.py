"""Train a small network in bfloat16 and with `lowprec.torch.Linear`, and plot both losses."""

import argparse

import torch
from matplotlib.figure import Figure
from torch import nn

from lowprec.torch import swap_linear

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(format: str | None, steps: int) -> list[float]:
    """Learn a fixed random function from noisy samples. Each run sees the same ones."""
    torch.manual_seed(0)
    teacher = torch.randn(128, 128, device=DEVICE) / 128**0.5
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).to(DEVICE)
    if format:
        swap_linear(model, format)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        x = torch.randn(256, 128, device=DEVICE)
        target = torch.tanh(x @ teacher) + 0.1 * torch.randn_like(x)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="fp8-1x128")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plot", default="loss.png")
    arguments = parser.parse_args()

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for format, style in [(None, "-"), (arguments.format, "--")]:
        losses, label = train(format, arguments.steps), format or "bfloat16"
        print(f"{label}: loss from {losses[0]:.5f} to {losses[-1]:.5f}")
        axes.semilogy(losses, style, label=label)
    axes.set(xlabel="step", ylabel="mean squared error", title="Training loss")
    axes.legend()
    figure.savefig(arguments.plot, dpi=150)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
