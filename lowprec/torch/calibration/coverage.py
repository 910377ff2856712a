"""How much of a text reached each matrix, and what a user should be told of that."""

from collections.abc import Iterator, Sequence

from lowprec.checkpoints.planning.steps import Step

_FEWEST_TOKENS = 2048


class Coverage:
    def __init__(self, steps: Sequence[Step], tokens: int) -> None:
        self._tokens = tokens
        self._widths = {
            _matrix_name(step, index): step.weight.shape[step.axis]
            for step in steps
            for index in range(step.weight.shape[0] if step.batch_dims else 1)
        }
        self._counts: dict[str, int] = {}

    def record(self, step: Step, index: int, tokens: int) -> None:
        self._counts[_matrix_name(step, index)] = tokens

    @property
    def is_empty(self) -> bool:
        return not any(self._counts.values())

    def warnings_of_text(self) -> Iterator[str]:
        if self._tokens < (enough := max(_FEWEST_TOKENS, 2 * max(self._widths.values()))):
            yield (
                f"the calibration text has only {self._tokens:,} tokens, so it gains less and may "
                f"not be typical; give this model {enough:,} or more"
            )

    def warnings_of_run(self) -> Iterator[str]:
        if unseen := [name for name in self._widths if not self._counts.get(name)]:
            yield f"no token was seen to reach {self._some(unseen)}; they get only --search"

    def notes_of_run(self) -> Iterator[str]:
        counts = self._counts.items()
        if few := [name for name, n in counts if 0 < n < min(self._widths[name], self._tokens)]:
            yield f"{self._some(few)}, saw fewer tokens than they have inputs, so they gain less"

    def _some(self, names: list[str]) -> str:
        return f"{len(names)} of {len(self._widths)} matrices, such as {names[0]}"


def _matrix_name(step: Step, index: int) -> str:
    return f"{step.weight.name}[{index}]" if step.batch_dims else step.weight.name
