"""``python -m pfr_numpyro.cli`` is ``pfr``."""

from pfr_numpyro.cli import main

main()
