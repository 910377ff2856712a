"""What to do about a refusal or a warning. Each piece of advice is planned before it is given."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator

from lowprec.checkpoints import experts
from lowprec.checkpoints.conversion import Conversion, Misfit, plan
from lowprec.checkpoints.dialects import DEFAULT_TARGET
from lowprec.checkpoints.loaders import Finding
from lowprec.checkpoints.loaders.vllm import GROUP_SIZES
from lowprec.checkpoints.model import Model
from lowprec.checkpoints.request import Request, Storage
from lowprec.checkpoints.steps import Step
from lowprec.formats import FP8, MXFP4, NVFP4, Format, Int

_FITS_ANY_SHAPE = FP8(block="row")


def plan_with_advice(model: Model, request: Request) -> Conversion:
    """The findings join the warnings."""
    adviser = _Adviser(model, request)
    try:
        conversion = plan(model, request)
    except Misfit as misfit:
        raise ValueError(f"{misfit}. {adviser.for_misfit(misfit)}") from None
    advised = [adviser.for_finding(finding, conversion) for finding in conversion.findings]
    return conversion._replace(warnings=[*conversion.warnings, *advised])


class _Adviser:
    def __init__(self, model: Model, request: Request) -> None:
        self._model, self._request = model, request
        self._outcomes: dict[Request, list[str] | None] = {}

    def _outcome(self, request: Request) -> list[str] | None:
        """The loader of each fatal finding, or None if the request is refused."""
        if request not in self._outcomes:
            try:
                self._outcomes[request] = _failing_loaders(plan(self._model, request))
            except ValueError:
                self._outcomes[request] = None
        return self._outcomes[request]

    def _first(self, requests: Iterable[Request], suits: Callable[[list[str]], bool]) -> str | None:
        for request in requests:
            if (failing := self._outcome(request)) is not None and suits(failing):
                return request.options_since(self._request)
        return None

    def for_finding(self, finding: Finding, conversion: Conversion) -> str:
        if not finding.is_fatal:
            return finding.text
        request, before = self._request, _failing_loaders(conversion)
        skip = (finding.skip,) if finding.skip else ()
        changed = request._replace(
            skip=(*request.skip, *skip), activations=finding.activations or request.activations
        )
        others = [
            changed,
            changed._replace(overrides=()),
            *_in_other_formats(changed),
            *_in_other_formats(changed._replace(overrides=())),
        ]
        options = self._first(
            others, lambda failing: finding.loader not in failing and set(failing) <= set(before)
        )
        return f"{finding.text}; {options} works" if options else finding.text

    def for_misfit(self, misfit: Misfit) -> str:
        request = self._request
        kinds = dict.fromkeys(_pattern_for(step) for step in misfit.steps)
        near = dict.fromkeys(f for step in misfit.steps for f in _near(step.record.format))
        partly = [
            request._replace(overrides=(*request.overrides, *((kind, format) for kind in kinds)))
            for format in near
        ]
        partly.append(request._replace(skip=(*request.skip, *kinds)))
        ways = {
            "fits every weight": [*_in_other_formats(request)],
            "changes only such weights": partly,
        }

        def advice(suits: Callable[[list[str]], bool]) -> str:
            found = {effect: self._first(requests, suits) for effect, requests in ways.items()}
            return ", and ".join(f"{how} {effect}" for effect, how in found.items() if how)

        # What a loader would fail on is advised only where it would fail on everything.
        return (
            advice(lambda failing: not failing)
            or advice(lambda failing: True)
            or "--target lowprec holds any shape"
        )


def _failing_loaders(conversion: Conversion) -> list[str]:
    return [finding.loader for finding in conversion.findings if finding.is_fatal]


def _pattern_for(step: Step) -> str:
    """A pattern for a weight and its like in the other layers."""
    if experts.module_of(step.weight):
        return "experts"
    return re.sub(r"(?<![^.])[0-9]+(?=\.)", "*", glob.escape(step.weight.module))


def _near(format: Storage) -> list[Format]:
    """Formats to try in its place, the most alike first."""
    near: list[Format] = []
    if isinstance(format, Int):
        for symmetric in dict.fromkeys([format.symmetric, True]):
            near += [Int(format.bits, size, symmetric) for size in GROUP_SIZES]  # type: ignore[arg-type]
    elif isinstance(format, MXFP4 | NVFP4):
        near += [MXFP4(), NVFP4()]
    return [*near, _FITS_ANY_SHAPE]


def _in_other_formats(request: Request) -> Iterator[Request]:
    if isinstance(request.format, str):
        return
    if request.target == "hf-fp8":
        yield from (request._replace(format=FP8(block=(side, side))) for side in (64, 32))
    target = request.target and DEFAULT_TARGET
    for format in [request.format, *_near(request.format)]:
        yield request._replace(format=format, target=target)
