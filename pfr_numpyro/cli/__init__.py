"""The ``pfr`` command. Nothing heavy is imported until a config has passed its checks."""

import io
import sys

from pfr_numpyro.cli.app import app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows redirects output in a code page, which may lack a label's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="pfr")
