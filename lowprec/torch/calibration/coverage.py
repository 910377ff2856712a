"""How much of a text reached each matrix, and what a user should be told of that."""

from collections.abc import Iterable, Iterator, Mapping

from lowprec.checkpoints.planning.steps import Step
from lowprec.torch.calibration.inputs import Inputs

_FEWEST_TOKENS = 2048


class Coverage:
    def __init__(self, steps: Iterable[Step]) -> None:
        self._widths = {
            _matrix_name(step, index): step.weight.shape[step.axis]
            for step in steps
            for index in range(step.weight.shape[0] if step.batch_dims else 1)
        }
        self.tokens: dict[str, int] = {}  # For each matrix that any reached.

    def record(self, step: Step, inputs: Mapping[int, Inputs]) -> None:
        self.tokens |= {_matrix_name(step, n): inputs[n].tokens for n in sorted(inputs)}

    def short_text_warnings(self, tokens: int) -> Iterator[str]:
        if tokens < (enough := max(_FEWEST_TOKENS, 2 * max(self._widths.values()))):
            yield (
                f"the calibration text has only {tokens:,} tokens, so it gains less and may "
                f"not be typical; give this model {enough:,} or more"
            )

    def unreached_warnings(self) -> Iterator[str]:
        if unseen := [name for name in self._widths if name not in self.tokens]:
            yield f"no token was seen to reach {self._some(unseen)}; they get only --search"

    def few_token_notes(self, tokens: int) -> Iterator[str]:
        counts = self.tokens.items()
        if few := [name for name, n in counts if n < min(self._widths[name], tokens)]:
            yield f"{self._some(few)}, saw fewer tokens than they have inputs, so they gain less"

    def _some(self, names: list[str]) -> str:
        return f"{len(names)} of {len(self._widths)} matrices, such as {names[0]}"


def _matrix_name(step: Step, index: int) -> str:
    return f"{step.weight.name}[{index}]" if step.batch_dims else step.weight.name
