"""The licence texts of the libraries that a package of Ingot holds."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import relocate

# Those whose code is compiled into Ingot's own binaries.
COMPILED_IN = {"cli11", "dlpack", "libprotobuf-static", "nanobind", "nlohmann_json", "tomlplusplus"}
KEPT = relocate.TOOLCHAIN / "var" / "licences"


def packages() -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in relocate.TOOLCHAIN.glob("conda-meta/*.json")]


def keep_texts() -> None:
    """Conda leaves the texts in its download cache, which may be cleaned at any time."""
    for package in packages():
        texts = Path(package["extracted_package_dir"], "info", "licenses")
        if texts.exists() and not (KEPT / package["name"]).exists():
            shutil.copytree(texts, KEPT / package["name"], dirs_exist_ok=True)


def write(folder: Path, libraries: list[Path]) -> None:
    """Fill `folder` with Ingot's licence, and with one folder for each package that it holds."""
    keep_texts()
    folder.mkdir(parents=True)
    shutil.copy(relocate.ROOT / "LICENSE", folder)
    files = {str(library.resolve().relative_to(relocate.TOOLCHAIN)) for library in libraries}
    lines = []
    for package in packages():
        name = package["name"]
        if name not in COMPILED_IN and files.isdisjoint(package["files"]):
            continue
        if not (KEPT / name).exists():
            sys.exit(f"the licence text of {name} is gone; set up {relocate.TOOLCHAIN} anew")
        shutil.copytree(KEPT / name, folder / name)
        lines.append(f"{name} {package['version']}: {package['license']}\n")
    credit = "This software is based in part on the work of the Independent JPEG Group.\n\n"
    (folder / "THIRD-PARTY.txt").write_text(credit + "".join(sorted(lines)))


if __name__ == "__main__":
    keep_texts()
