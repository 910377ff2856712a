"""What is compiled into one use of the primitive."""

import functools
from dataclasses import dataclass

import jax
import numpy as np

from lowprec.core.layout import Shape
from lowprec.core.operations import Operation
from lowprec.core.tasks import Task
from lowprec.core.text import has_text
from lowprec.interop.jax import check_width
from lowprec.jax.bridge.cuts import Cuts, cuts_of


@has_text
@dataclass(frozen=True)
class Step:
    operation: Operation
    shape: Shape
    numbers: tuple[int, ...] = ()
    is_noise_local: bool = False

    @functools.cached_property
    def task(self) -> Task:
        return Task(self.operation, self.shape)

    @property
    def cuts(self) -> Cuts | None:
        return cuts_of(self.operation, self.shape, self.is_noise_local)

    @property
    def output_types(self) -> list[jax.ShapeDtypeStruct]:
        types = [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in self.task.outputs]
        for own in types:
            check_width(own.dtype, "the result's dtype")
        return types
