"""The ``pfr`` command. Nothing heavy is imported until a config has passed its checks."""

from pfr_numpyro.cli.app import app


def main() -> None:
    app(prog_name="pfr")
