"""The schema of a config file."""

import pkgutil
import unicodedata
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from pfr_numpyro.estimators.steps import Band, read_steps

STEPS_IN_TOML = '["snv", { savgol = { window = 15, derivative = 1 } }, { range = [1100, 2400] }]'


def clean_label(label: str) -> str:
    """A label without outer spaces, and with each accented letter in one standard form."""
    return unicodedata.normalize("NFC", label.strip())


def _as_label(value: Any) -> Any:
    """Wavelengths and positions may be written without quotes."""
    return clean_label(str(value)) if type(value) in (str, int, float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Label = Annotated[str, BeforeValidator(_as_label)]
Labels = Annotated[list[Label], BeforeValidator(_as_list)]
Location = Annotated[Path, Field(strict=False)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, ser_json_inf_nan="strings"
    )


class TableFormat(Section):
    """How a file lays its table out. What is left unset is read off the file, where that is safe."""

    samples: Literal["rows", "columns"] = "rows"
    header: bool | None = None
    skip_rows: NonNegativeInt | list[PositiveInt] = 0
    rows: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    feature_names: Label | None = None
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8-sig"
    sheet: Label | None = None
    missing: Labels = Field(default=["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"])
    id: Label | None = None
    drop_samples: Labels = Field(default=[])
    keep_samples: Labels = Field(default=[])

    @model_validator(mode="after")
    def _possible_layout(self) -> Self:
        if self.rows and self.rows[0] >= self.rows[1]:
            raise ValueError("rows gives the table's first line and then its last, as in rows = [2, 62]")
        if self.feature_names is not None and (self.samples != "columns" or self.header is False):
            raise ValueError('feature_names names a column in the header of a table with samples = "columns"')
        return self


class Data(TableFormat):
    """The table, and the role of each column. A column without a role is a predictor."""

    path: Location | None = None
    dataset: Literal["pectin", "case_control"] | None = None
    response: Label | Annotated[list[Label], Field(min_length=1)] | None = None
    joint: bool = True
    covariates: Labels = Field(default=[])
    groups: Label | None = None
    sample_weight: Label | None = None
    drop: Labels = Field(default=[])
    keep: Labels = Field(default=[])

    @property
    def responses(self) -> list[str]:
        return [] if self.response is None else _as_list(self.response)

    @property
    def weight_columns(self) -> list[str]:
        return [] if self.sample_weight is None else [self.sample_weight]

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.dataset is None):
            raise ValueError("give either path, for your own table, or dataset, for a packaged one")
        return self


class EstimatorArguments(Section):
    """What is left unset keeps the estimator's own default."""

    prior_name: ClassVar[str]

    n_factors: Literal["auto"] | NonNegativeInt | None = None
    prior: Literal["default", "paper"] | dict[str, Any] | None = None
    standardize: bool | None = None
    num_warmup: NonNegativeInt | None = None
    num_samples: PositiveInt | None = None
    num_chains: PositiveInt | None = None
    thinning: Literal["auto"] | PositiveInt | None = None
    max_seconds: Annotated[float, Field(gt=0)] | None = None
    dtype: Literal["float64", "float32"] | None = None
    random_state: NonNegativeInt | None = None
    progress_bar: bool | None = None

    @property
    def prior_type(self) -> type:
        """The class that a table of ``prior`` keys fills. It is imported only when there is one."""
        return pkgutil.resolve_name(self.prior_name)


class RegressionArguments(EstimatorArguments):
    prior_name = "pfr_numpyro:RegressionPrior"

    expected_direct_effects: Annotated[float, Field(gt=0)] | None = None
    num_warmup: Literal["auto"] | NonNegativeInt | None = None  # type: ignore[assignment]
    num_samples: Literal["auto"] | PositiveInt | None = None  # type: ignore[assignment]
    sparse: bool | None = None
    robust: bool | None = None
    spectrum: bool | Literal["auto"] | None = None
    nonlinear: bool | None = None
    preprocess: Any = None

    @field_validator("preprocess")
    @classmethod
    def _known_steps(cls, preprocess: Any) -> Any:
        read_steps(preprocess, STEPS_IN_TOML)
        return preprocess


class CovarianceArguments(EstimatorArguments):
    prior_name = "pfr_numpyro:CovariancePrior"

    robust: bool | None = None
    half_life: Annotated[float, Field(gt=0)] | None = None
    method: Literal["gibbs", "mean", "map"] | None = None
    max_draws_gib: Annotated[float, Field(gt=0)] | None = None
    n_shards: PositiveInt | None = None
    rho: Literal["learn"] | Annotated[float, Field(ge=0, le=1)] | None = None


class Evaluation(Section):
    """Held-out or cross-validated error. Samples that share a value of ``groups`` stay together."""

    test_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    groups: Label | None = None
    ordered: bool = False
    window: Annotated[int, Field(ge=2)] | None = None
    baselines: bool = True
    random_state: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @model_validator(mode="after")
    def _one_method(self) -> Self:
        if (self.test_fraction is None) == (self.folds is None):
            raise ValueError("give either test_fraction, for one held-out set, or folds, to cross-validate")
        if self.window and not self.ordered:
            raise ValueError("window counts back in time, so it needs ordered = true")
        return self


class Report(Section):
    """What the result tables state."""

    interval: Annotated[float, Field(gt=0, lt=1)] = 0.9
    false_discovery_rate: Annotated[float, Field(gt=0, lt=1)] = 0.1
    band_effects: list[Band] | None = None


class Compute(Section):
    device: Literal["auto", "cpu", "gpu"] = "auto"
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0
    cache: bool | Location = True


class Distributed(Section):
    """Arguments of ``jax.distributed.initialize``, which finds those left unset under SLURM or Open MPI."""

    coordinator_address: str | None = None
    coordinator_bind_address: str | None = None
    num_processes: PositiveInt | None = None
    process_id: NonNegativeInt | None = None
    local_device_ids: list[NonNegativeInt] | None = None
    initialization_timeout: PositiveInt = 300
    shutdown_timeout_seconds: PositiveInt = 300


class Config(Section):
    """What every model's config has."""

    model: Literal["partial_factor", "partial_factor_classifier", "factor_covariance"]
    output: Location
    data: Data
    estimator: EstimatorArguments = EstimatorArguments()
    evaluation: Evaluation | None = None
    report: Report = Report()
    compute: Compute = Compute()

    @property
    def groups(self) -> str | None:
        """The column that names each row's sample or subject, for the fit and the evaluation alike."""
        return self.data.groups or (self.evaluation.groups if self.evaluation else None)

    @property
    def reads_own_columns(self) -> bool:
        """Whether each process of a run reads a share of the table."""
        return False

    @model_validator(mode="after")
    def _one_grouping(self) -> Self:
        if self.evaluation and self.evaluation.groups not in (None, self.groups):
            raise ValueError("data.groups and evaluation.groups name different columns: give one of them")
        return self


class RegressionConfig(Config):
    estimator: RegressionArguments = RegressionArguments()

    @model_validator(mode="after")
    def _has_response(self) -> Self:
        if not self.data.responses:
            raise ValueError(f'model "{self.model}" needs data.response, the column to predict')
        if self.data.sample_weight is not None:
            raise ValueError(f'model "{self.model}" takes no data.sample_weight')
        return self


class CovarianceConfig(Config):
    estimator: CovarianceArguments = CovarianceArguments()
    distributed: Distributed | None = None

    @property
    def reads_own_columns(self) -> bool:
        suffix = "" if self.data.path is None else self.data.path.suffix.lower()
        by_feature = suffix == ".npy" or (suffix in (".parquet", ".pq") and self.data.samples == "rows")
        return self.distributed is not None and by_feature

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.data.responses or self.data.covariates:
            raise ValueError(
                f'model "{self.model}" takes no data.response or data.covariates. '
                "To leave columns out, list them in data.drop"
            )
        if self.report.band_effects is not None:
            raise ValueError(f'model "{self.model}" has no coefficients for report.band_effects to sum')
        if self.distributed and self.estimator.random_state is None:
            raise ValueError("[distributed] needs estimator.random_state, so that the processes agree")
        if self.distributed and (self.estimator.n_shards or 1) < 2:
            raise ValueError("[distributed] needs estimator.n_shards of 2 or more, best one for each device")
        if self.estimator.half_life and self.evaluation and not self.evaluation.ordered:
            raise ValueError("estimator.half_life takes the rows in order, so set evaluation.ordered = true")
        if self.distributed and self.evaluation:
            raise ValueError("[evaluation] runs on one host, so it cannot go with [distributed]")
        return self


class Prediction(Section):
    """What ``pfr predict`` can be told."""

    data: TableFormat = TableFormat()
    report: Report = Report()
