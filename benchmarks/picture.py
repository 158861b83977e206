"""Draw docs/images/spectra.png, by running the example of docs/plots.md."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"

if __name__ == "__main__":
    (example,) = re.findall(r"^```python\n(.*?)^```", (DOCS / "plots.md").read_text("utf-8"), re.M | re.S)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(example, {})
        shutil.copy("spectra.png", DOCS / "images")
