"""What `pip install` calls on a source tree. `./dev` brings the compiler and the libraries."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: Any = None
) -> str:
    # pip isolates its own Python through this variable, which would break the toolchain's.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["./dev", "wheel", folder], env=variables, check=True)
        (wheel,) = Path(folder).iterdir()
        shutil.copy(wheel, wheel_directory)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:
    raise NotImplementedError("there is no source distribution; install from the git repository")
