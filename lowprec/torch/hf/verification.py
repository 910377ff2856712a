"""Running a model and its conversion with transformers, and measuring how far apart they are."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowprec.checkpoints.text import BUILT_IN, read_text
from lowprec.checkpoints.verification import loadable_folder
from lowprec.torch.hf import running
from lowprec.torch.hf.building import Failure

# A model with small logits has a small KL divergence from any other, so relative errors count too.
# Unrelated values are off by √2 and zeros by 1; 4-bit weights by 0.1 to 0.3.
_LARGEST_OUTPUT_ERROR = 0.8
_LARGEST_WEIGHT_ERROR = 0.9
_FIGURES = ("kl_divergence", "top1_agreement", "output_error", "weight_error", "worst_weight")


def verify(
    original: str,
    converted: str,
    text_file: Path | None,
    device_name: str,
    largest_kl: float,
    is_packed: bool,
) -> dict[str, Any]:
    """The report of `lowprec verify`, whose `failures` is empty if all is well.

    One model is in memory at a time. With `is_packed`, lowprec's `from_pretrained` loads both.
    """
    device = running.choose_device(device_name)
    text = read_text(text_file) if text_file else BUILT_IN
    folders = [loadable_folder(each, is_packed) for each in (original, converted)]
    try:
        before = running.LoadedModel(folders[0], device, is_packed)
        batches, notes = running.batches_for(before.model, folders, text)
        wanted = before.observe(batches)
    except Failure as failure:
        raise ValueError(f"the original, {original}, {failure}") from None
    if not all(output.isfinite().all() for output in wanted.outputs):
        raise ValueError(f"the original, {original}, gives values that are not finite")
    del before

    report: dict[str, Any] = {"original": original, "converted": converted, "device": device}
    report |= {"missing": [], "unexpected": [], "tokens": 0, **dict.fromkeys(_FIGURES)}
    report |= {"notes": notes, "warnings": [], "failures": []}
    if wanted.missing:
        report["warnings"].append(
            f"the original lacks {wanted.missing[0]}, which is therefore random in both models"
        )
    try:
        got = running.LoadedModel(folders[1], device, is_packed).observe(batches)
        has_same_tokens = running.has_same_tokens(folders, text)
    except Failure as failure:
        return report | {"failures": [f"{converted} {failure}"]}
    report["missing"] = _new_names(got.missing, wanted.missing)
    unexpected = _new_names(got.unexpected, wanted.unexpected)
    report["unexpected"] = [name for name in unexpected if not name.endswith(".input_global_scale")]
    if report["unexpected"] != unexpected:
        report["warnings"].append(
            "transformers ignores activation scales here, so they go untested"
        )
    report |= _weight_figures(got.samples, wanted.samples)
    failures = [
        f"{len(report[kind])} weights are {kind}, such as {report[kind][0]}"
        for kind in ("missing", "unexpected")
        if report[kind]
    ]
    if [each.shape for each in got.outputs] != [each.shape for each in wanted.outputs]:
        failures.append("its output has another shape than the original's")
    elif not all(output.isfinite().all() for output in got.outputs):
        failures.append("its output is not finite")
    else:
        report |= _output_figures(got.outputs, wanted.outputs, wanted.are_logits)
    if not has_same_tokens:
        failures.append("its tokenizer is missing, or gives other tokens than the original's")
    failures += [f"{name} is not finite" for name in got.not_finite[:1] if not wanted.not_finite]
    limits = [
        ("kl_divergence", "its KL divergence from the original", largest_kl),
        ("output_error", "the relative error of its output", _LARGEST_OUTPUT_ERROR),
        ("weight_error", f"the relative error of {report['worst_weight']}", _LARGEST_WEIGHT_ERROR),
    ]
    failures += [
        f"{what} is {report[key]:.3g}, which is over {limit:g}"
        for key, what, limit in limits
        if report[key] is not None and report[key] > limit
    ]
    return report | {"failures": failures}


def _new_names(found: Sequence[str], known: Sequence[str]) -> list[str]:
    """The `found` weights, except in modules that `known` names too, such as unused heads."""

    def module(name: str) -> str:
        return re.sub(r"(?<=experts)\..*|\.[^.]*$", "", name, count=1)

    modules = set(map(module, known))
    return [name for name in found if module(name) not in modules]


def _weight_figures(got: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, Any]:
    errors = {
        name: float((got[name] - sample).norm() / sample.norm())
        for name, sample in wanted.items()
        if name in got and got[name].shape == sample.shape and sample.any()
    }
    worst = max(errors, key=errors.__getitem__, default=None)
    return {"worst_weight": worst, "weight_error": errors[worst]} if worst else {}


def _output_figures(got: list[Tensor], wanted: list[Tensor], are_logits: bool) -> dict[str, Any]:
    """The differences between two models' outputs, which have a row for each token."""
    sums = torch.zeros(4, dtype=torch.float64)
    for ours, theirs in zip(got, wanted, strict=True):
        x, y = theirs.double(), ours.double()
        if are_logits:  # Adding one number to a row changes no probability.
            x, y = x - x.mean(-1, keepdim=True), y - y.mean(-1, keepdim=True)
        p, q = x.log_softmax(-1), y.log_softmax(-1)
        terms = p.exp() * (p - q), x.argmax(-1) == y.argmax(-1), (x - y) ** 2, x**2
        sums += torch.stack([term.sum(dtype=torch.float64) for term in terms])
    kl, agreeing, noise, signal = sums.tolist()
    tokens = sum(map(len, wanted))
    figures = {"tokens": tokens, "output_error": (noise / (signal or 1)) ** 0.5}
    if are_logits:
        figures |= {"kl_divergence": max(kl / tokens, 0), "top1_agreement": agreeing / tokens}
    return figures
