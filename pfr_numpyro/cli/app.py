"""The commands, their options and their exit codes."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import typer

from pfr_numpyro.cli.signals import Terminated
from pfr_numpyro.errors import SamplingError
from pfr_numpyro.version import __version__

log = logging.getLogger(__name__)

FAILED, BAD_INPUT = 1, 2
RESUME_HINTS = {"run": "The same command resumes the run."}

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)

ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A TOML file. Paths in it are relative to the file.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Set any config key, as in estimator.num_samples=500. Repeatable."
    ),
]
TableAssignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Set report.interval, or a key on the table, as in data.id=name."
    ),
]
Seed = Annotated[int | None, typer.Option(help="Set estimator.random_state.")]
Response = Annotated[
    str | None, typer.Option(help="Set data.response. The file's own responses stay out of the predictors.")
]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Set the output folder.")]
Device = Annotated[str | None, typer.Option(metavar="auto|cpu|gpu", help="Set compute.device.")]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace finished results, or an unfinished run with other settings."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def pfr(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Bayesian factor regression and covariance estimation, from config files. Start with: pfr demo

    Exit codes: 0 done, 1 the run failed, 2 bad input, 130 or 143 stopped by SIGINT or SIGTERM.
    """


def _config_command(action: Callable[[Any, Any, bool], str]) -> Callable[..., None]:
    """Make a command of a function of a config, its samples and ``overwrite`` that returns a report."""

    @app.command(action.__name__, help=action.__doc__)
    def command(
        config: ConfigFile,
        assignments: Assignments = None,
        seed: Seed = None,
        response: Response = None,
        output: Output = None,
        device: Device = None,
        overwrite: Overwrite = False,
    ) -> None:
        options = {
            "estimator.random_state": seed,
            "data.response": response,
            "output": None if output is None else str(output),
            "compute.device": device,
        }
        given = {key: value for key, value in options.items() if value is not None}
        # Each import is slower than the one before, and waits until the steps before it have passed.
        with _reporting(RESUME_HINTS.get(action.__name__, "")):
            from pfr_numpyro.cli.config_file import load_config, parse_assignments

            settings = load_config(config, parse_assignments(assignments or []) | given)
            from pfr_numpyro.cli.samples import read_samples

            # A process learns which columns are its own once it has joined the others.
            later = action.__name__ == "run" and settings.reads_own_columns
            typer.echo(action(settings, None if later else read_samples(settings), overwrite))

    return command


@_config_command
def run(config: Any, samples: Any, overwrite: bool) -> str:
    """Fit a config's model and write its results.

    After a kill or a full disk, the same command resumes. The least config is:

    \b
        model = "partial_factor"
        output = "out"
        [data]
        path = "data.csv"
        response = "y"
    """
    from pfr_numpyro.cli.run import run as run_config

    return run_config(config, samples, overwrite)


@_config_command
def check(config: Any, samples: Any, overwrite: bool) -> str:
    """Validate a config, its data and its device, and estimate memory.

    Nothing is sampled, and the output folder is left as it is.
    """
    from pfr_numpyro.cli.check import check as check_config

    return check_config(config, samples, overwrite)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A saved model, such as out/model.nc.")],
    table: Annotated[Path, typer.Argument(help="New samples: CSV, TSV, xlsx, Parquet or .npy.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A CSV file to write, in place of standard output.")
    ] = None,
    assignments: TableAssignments = None,
    scores: Annotated[bool, typer.Option("--scores", help="Add each sample's factor scores.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output file.")] = False,
) -> None:
    """Apply a saved model to a new table.

    Columns are matched by name. Each sample gets its prediction, its interval and an outlier flag.
    """
    with _reporting():
        from pfr_numpyro.cli.config_file import parse_assignments

        overrides = parse_assignments(assignments or [])
        if output is not None:
            _check_destination(output, [model, table], overwrite)
        from pfr_numpyro.cli.outputs import csv_text, write_table
        from pfr_numpyro.cli.predict import predict as predict_table

        predictions = predict_table(model, table, overrides, scores)
        if output is None:
            typer.echo(csv_text(predictions).encode(), nl=False)
        else:
            write_table(predictions, output)


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where the config and the results go.")] = Path("pfr-demo"),
    overwrite: Overwrite = False,
) -> None:
    """Fit the packaged pectin spectra, beside tuned PLS, ridge and lasso.

    The config is left in the folder as pectin.toml, to copy and adapt.
    """
    config = folder / "pectin.toml"
    with _reporting():
        if not config.exists():
            folder.mkdir(parents=True, exist_ok=True)
            config.write_bytes(files(__package__).joinpath(config.name).read_bytes())
        log.info("Running %s.", config)
    run(config, overwrite=overwrite)


def _check_destination(output: Path, inputs: list[Path], overwrite: bool) -> None:
    if output.resolve() in [path.resolve() for path in inputs]:
        raise ValueError(f"The output would replace the input, {output}.")
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"--output must name a file in a folder that exists, not {output}.")
    if output.exists() and not overwrite:
        raise ValueError(f"{output} exists. Choose another output, or pass --overwrite.")


@contextmanager
def _reporting(resume_hint: str = "") -> Iterator[None]:
    """Log plainly to standard error, and turn each kind of ending into its exit code."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        logging.Formatter("%(message)s" if sys.stderr.isatty() else "%(asctime)s %(message)s", "%F %T")
    )
    package = logging.getLogger("pfr_numpyro")
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    try:
        yield
    except (KeyboardInterrupt, Terminated, InterruptedError) as stop:
        log.error("Stopped. %s", resume_hint)
        number = signal.SIGINT if isinstance(stop, KeyboardInterrupt) else signal.SIGTERM
        raise typer.Exit(128 + number) from None
    except (ValueError, MemoryError) as error:
        if type(error) not in (ValueError, MemoryError) or not error.args:
            raise  # A failed factorisation or allocation, say, which is not the input's fault.
        log.error("Error: %s", error)
        raise typer.Exit(BAD_INPUT) from None
    except SamplingError as error:
        log.error("Failed: %s", error)
        raise typer.Exit(FAILED) from None
    except OSError as error:
        log.error("Failed: %s. %s", error, resume_hint)
        raise typer.Exit(FAILED) from None
    finally:
        package.removeHandler(handler)
