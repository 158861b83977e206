from jaxtyping import install_import_hook

import tests.shapes  # noqa: F401  (the hook finds it by name)

install_import_hook("pfr_numpyro", "tests.shapes.check_shapes")
