"""Build the self-contained wheel. Use it through `./dev wheel`."""

import argparse
import platform
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import ingot
import licences
import relocate

PYTHON_TAG = f"cp{sys.version_info.major}{sys.version_info.minor}"
# glibc 2.28 would do, but this policy also promises the libgcc and libstdc++ of GCC 12.
TAG = f"{PYTHON_TAG}-{PYTHON_TAG}-manylinux_2_35_{platform.machine()}"
INFO = {
    "WHEEL": f"Wheel-Version: 1.0\nGenerator: ingot\nRoot-Is-Purelib: false\nTag: {TAG}\n",
    "entry_points.txt": "[console_scripts]\ningot = ingot._command:main\n",
}
COMMAND = """\
import os
import sys


def main() -> None:
    os.execv(os.path.join(os.path.dirname(__file__), "bin", "ingot"), ["ingot", *sys.argv[1:]])
"""


def metadata(licence_folder: Path) -> str:
    project = tomllib.loads((relocate.ROOT / "pyproject.toml").read_text())["project"]
    lines = [
        "Metadata-Version: 2.4",
        f"Name: {project['name']}",
        f"Version: {ingot.__version__}",
        f"Summary: {project['description']}",
        f"License-Expression: {project['license']}",
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {need}" for need in project["dependencies"]),
    ]
    for extra, needs in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f'Requires-Dist: {need}; extra == "{extra}"' for need in needs]
    texts = sorted(path for path in licence_folder.rglob("*") if path.is_file())
    lines += [f"License-File: {text.relative_to(licence_folder)}" for text in texts]
    return "\n".join(lines) + "\n"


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
    licences.write(info / "licenses", libraries)
    for name, text in {**INFO, "METADATA": metadata(info / "licenses")}.items():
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
