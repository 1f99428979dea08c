"""Build the self-contained wheel. Use it through `./dev wheel`."""

import argparse
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import ingot
import relocate

PYTHON_TAG = f"cp{sys.version_info.major}{sys.version_info.minor}"
# glibc 2.28 would do, but Highway needs the libgcc of GCC 12, which this policy promises.
TAG = f"{PYTHON_TAG}-{PYTHON_TAG}-manylinux_2_35_{platform.machine()}"
METADATA = {
    "METADATA": f"""\
Metadata-Version: 2.4
Name: ingot-engine
Version: {ingot.__version__}
Summary: {ingot.__doc__}
License-File: LICENSE
Requires-Dist: numpy
Provides-Extra: cuda
Requires-Dist: nvidia-cuda-nvrtc>=13,<14; extra == "cuda"
""",
    "WHEEL": f"Wheel-Version: 1.0\nGenerator: ingot\nRoot-Is-Purelib: false\nTag: {TAG}\n",
    "entry_points.txt": "[console_scripts]\ningot = ingot._command:main\n",
}
COMMAND = """\
import os
import sys


def main() -> None:
    os.execv(os.path.join(os.path.dirname(__file__), "bin", "ingot"), ["ingot", *sys.argv[1:]])
"""


def lay_out(prefix: Path, site: Path) -> None:
    """Move an installation's command and libraries inside its Python package, under `site`."""
    libraries = relocate.toolchain_libraries(prefix)
    package = Path(shutil.move(prefix / "python" / "ingot", site))
    shutil.rmtree(prefix / "lib" / "cmake")
    for folder in ("bin", "lib"):
        shutil.move(prefix / folder, package)
    for binary in relocate.binaries(package):
        relocate.redirect(binary, libraries, package / "lib", site / "nvidia" / "cu13" / "lib")
    relocate.copy_libraries(libraries, package / "lib")
    (package / "_command.py").write_text(COMMAND)

    info = site / f"ingot_engine-{ingot.__version__}.dist-info"
    (info / "licenses").mkdir(parents=True)
    shutil.copy(relocate.ROOT / "LICENSE", info / "licenses")
    for name, text in METADATA.items():
        (info / name).write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as prefix, tempfile.TemporaryDirectory() as site:
        relocate.install(Path(prefix))
        lay_out(Path(prefix), Path(site))
        print(relocate.run(sys.executable, "-m", "wheel", "pack", "-d", folder, site), end="")


if __name__ == "__main__":
    main()
