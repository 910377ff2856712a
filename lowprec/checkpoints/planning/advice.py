"""What to do about a refusal or a warning. Each piece of advice is planned before it is given."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from lowprec.checkpoints.dialects import DEFAULT_TARGET
from lowprec.checkpoints.dialects.target import LOADERS
from lowprec.checkpoints.planning.conversion import Conversion, ShapeError, plan
from lowprec.checkpoints.planning.loaders import Effect, Finding, failures, grounds_for_refusal
from lowprec.checkpoints.planning.loaders.vllm import GROUP_SIZES
from lowprec.checkpoints.planning.request import Request, Storage
from lowprec.checkpoints.planning.selection import pattern_for
from lowprec.checkpoints.reading.model import Model
from lowprec.formats import FP8, MXFP4, NVFP4, Format, Int

_FITS_ANY_SHAPE = FP8(block="row")


def plan_with_advice(model: Model, request: Request) -> Conversion:
    """Plan a conversion, and refuse or warn of what its loaders would do, with remedies."""
    adviser = _Adviser(model, request)
    try:
        conversion = plan(model, request)
    except ShapeError as misfit:
        raise ValueError(f"{misfit.cause}. {adviser.for_misfit(misfit)}") from None
    if grounds := grounds_for_refusal(conversion.findings, request.loader):
        raise ValueError("; ".join([grounds[0].text, *adviser.for_refusal(conversion)]))
    findings = [each for each in conversion.findings if request.loader in (None, each.loader)]
    advised = ["; ".join([each.text, *adviser.for_warning(each, conversion)]) for each in findings]
    return conversion._replace(warnings=[*conversion.warnings, *advised])


class _Adviser:
    def __init__(self, model: Model, request: Request) -> None:
        self._model, self._request = model, request
        self._outcomes: dict[Request, set[str] | None] = {request: None}  # It is no advice.

    def _outcome(self, request: Request) -> set[str] | None:
        """The intended loaders that stop on a request's output, or None if it is refused."""
        if request not in self._outcomes:
            try:
                findings = plan(self._model, request).findings
            except ValueError:
                self._outcomes[request] = None
            else:
                is_refused = grounds_for_refusal(findings, request.loader)
                stopping = {each.loader for each in failures(findings, request.loader)}
                self._outcomes[request] = None if is_refused else stopping
        return self._outcomes[request]

    def _first(self, requests: Iterable[Request], suits: Callable[[set[str]], bool]) -> str | None:
        for request in requests:
            if (stopping := self._outcome(request)) is not None and suits(stopping):
                return request.options_since(self._request)
        return None

    def for_refusal(self, conversion: Conversion) -> Iterator[str]:
        """Options for the loaders that were asked for, and a loader that needs no others."""
        request = self._request
        remedies = _remedies(request, failures(conversion.findings, request.loader))
        if options := self._first(remedies, lambda stopping: not stopping):
            yield f"{options} works"
        assert conversion.dialect is not None
        able = (
            each for each in conversion.dialect.loaders if not failures(conversion.findings, each)
        )
        for loader in able:
            if options := self._first([request._replace(loader=loader)], lambda stopping: True):
                yield f"{options} works, for {LOADERS[loader]} alone"
                return

    def for_warning(self, finding: Finding, conversion: Conversion) -> Iterator[str]:
        if finding.effect is Effect.REMARK:
            return
        others = {each.loader for each in failures(conversion.findings, None)} - {finding.loader}
        remedies = [*_remedies(self._request, [finding])]
        options = self._first(remedies, lambda stopping: not stopping)
        if options := options or self._first(remedies, lambda stopping: stopping <= others):
            yield f"{options} works"

    def for_misfit(self, misfit: ShapeError) -> str:
        request = self._request
        kinds = dict.fromkeys(pattern_for(step.weight) for step in misfit.steps)
        near = dict.fromkeys(
            f for step in misfit.steps for f in _similar_formats(step.record.format)
        )
        partly = [
            request._replace(overrides=(*request.overrides, *((kind, format) for kind in kinds)))
            for format in near
        ]
        partly.append(request._replace(skip=(*request.skip, *kinds)))
        ways = {
            "fits every weight": [*_in_other_formats(request)],
            "changes only such weights": partly,
        }

        def advice(suits: Callable[[set[str]], bool]) -> str:
            found = {effect: self._first(requests, suits) for effect, requests in ways.items()}
            return ", and ".join(f"{how} {effect}" for effect, how in found.items() if how)

        # What a loader would stop on is advised only where it would stop on everything.
        return (
            advice(lambda stopping: not stopping)
            or advice(lambda stopping: True)
            or f"{'--for lowprec ' if request.loader else ''}{misfit.advice}"
        )


def _remedies(request: Request, findings: list[Finding]) -> Iterator[Request]:
    """Requests that may be free of the findings, those that keep most of the format first."""
    activations = next(filter(None, (each.activations for each in findings)), request.activations)
    request = request._replace(activations=activations)
    skips = dict.fromkeys(filter(None, (each.skip for each in findings)))
    skipping = request._replace(skip=(*request.skip, *skips))
    yield request._replace(target=request.target and DEFAULT_TARGET)
    yield skipping
    if any(each.is_of_expert_format for each in findings):
        for format in _similar_formats(request.format):
            yield skipping._replace(overrides=(*request.overrides, ("experts", format)))
    if isinstance(request.format, Format):  # Else nothing would be quantized.
        yield skipping._replace(overrides=())
    yield from _in_other_formats(request)
    yield from _in_other_formats(skipping)
    yield from _in_other_formats(skipping._replace(overrides=()))


def _similar_formats(format: Storage) -> list[Format]:
    """Formats to try in its place, the most alike first."""
    near: list[Format] = []
    if isinstance(format, Int):
        for symmetric in dict.fromkeys([format.symmetric, True]):
            near += [Int(format.bits, size, symmetric) for size in GROUP_SIZES]  # type: ignore[arg-type]
    elif isinstance(format, MXFP4 | NVFP4):
        near += [MXFP4(), NVFP4()]
    elif isinstance(format, FP8) and format._scheme.is_square:
        near += [replace(format, block=(side, side)) for side in (128, 64, 32)]
    return [*near, _FITS_ANY_SHAPE]


def _in_other_formats(request: Request) -> Iterator[Request]:
    if isinstance(request.format, str):
        return
    for format in [request.format, *_similar_formats(request.format)]:
        for target in dict.fromkeys([request.target, request.target and DEFAULT_TARGET]):
            yield request._replace(format=format, target=target)
