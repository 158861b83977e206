"""The ``preprocess`` setting: each step's name and options, checked alike in Python and in a config."""

import json
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator

# The first and last label of some columns, or two wavelengths that bound them.
type Band = Annotated[list[int | float | str], Field(min_length=2, max_length=2)]


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    name: ClassVar[str]


class Range(Step):
    """Keeps the predictors that lie in any of the bands."""

    name = "range"

    bands: Annotated[list[Band], Field(min_length=1)]


class RowStep(Step):
    """Changes each row's predictors: all of them, or those in the band ``columns``."""

    columns: Band | None = None


class Log1p(RowStep):
    name = "log1p"


class CenteredLogRatio(RowStep):
    name = "clr"

    pseudocount: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


class SpectralStep(RowStep):
    """Takes its columns for a spectrum."""


class StandardNormalVariate(SpectralStep):
    name = "snv"


class ScatterCorrection(SpectralStep):
    name = "msc"


class SavitzkyGolay(SpectralStep):
    name = "savgol"

    window: int = 15
    polyorder: NonNegativeInt = 2
    derivative: NonNegativeInt = 0

    @model_validator(mode="after")
    def _can_be_fitted(self) -> Self:
        if self.window % 2 == 0 or self.window <= self.polyorder:
            raise ValueError(f"window must be an odd number of columns, above polyorder={self.polyorder}")
        if self.derivative > self.polyorder:
            raise ValueError(f"derivative must be at most polyorder={self.polyorder}")
        return self


STEPS: dict[str, type[Step]] = {
    step.name: step
    for step in (StandardNormalVariate, ScatterCorrection, SavitzkyGolay, Range, Log1p, CenteredLogRatio)
}
EXAMPLE = '["snv", {"savgol": {"window": 15, "derivative": 1}}, {"range": [1100, 2400]}]'


def read_steps(preprocess: Any, example: str = EXAMPLE) -> list[Step]:
    """An error shows the ``example``, which is in the syntax that its reader writes."""
    try:
        # The setting is saved as JSON, so what that cannot hold is refused before the fit.
        entries = [] if preprocess is None else json.loads(json.dumps(preprocess, default=_plain_number))
    except TypeError:
        entries = None
    if not isinstance(entries, list):
        raise ValueError(f"preprocess must be a list of named steps, such as {example}, not {preprocess!r}.")
    return [_read_step(entry, example) for entry in entries]


def _plain_number(value: Any) -> int | float:
    """NumPy's scalars as Python's. A config is checked without importing NumPy."""
    if not isinstance(value, Real):
        raise TypeError(type(value))
    return int(value) if isinstance(value, Integral) else float(value)


def _read_step(entry: Any, example: str) -> Step:
    name, options = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, {})
    if not (isinstance(name, str) and name in STEPS):
        raise ValueError(
            f"preprocess has no step {name!r}. The steps are {', '.join(STEPS)}, written as in {example}."
        )
    if STEPS[name] is Range:
        several = isinstance(options, list) and options and all(isinstance(each, list) for each in options)
        options = {"bands": options if several else [options]}
    try:
        return STEPS[name].model_validate(options)
    except ValidationError as error:
        (first, *_), known = error.errors(), ", ".join(STEPS[name].model_fields)
        reason = ": ".join([*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")])
        if STEPS[name] is Range:
            reason = "it takes [first, last], or a list of such pairs"
        elif first["type"] in ("extra_forbidden", "model_type"):
            reason = f"it takes a table of options, which are {known}"
        raise ValueError(f"The preprocess step {entry!r} is wrong: {reason}.") from None
