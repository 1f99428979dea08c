"""Make an installation independent of the toolchain that built it."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLCHAIN = Path(sys.prefix).resolve()
# A process must have one unwinder and one C++ library.
LEFT_TO_THE_SYSTEM = {"libgcc_s.so.1", "libstdc++.so.6"}
# Undefined symbols that GCC 12's libstdc++ lacks.
TOO_NEW = r"\*UND\*.*\((?:GLIBCXX_3\.4\.3[1-9]|CXXABI_1\.3\.1[4-9])\) +(\S+)"


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(prefix: Path) -> None:
    run("cmake", "--install", ROOT / "build", "--prefix", prefix)


def binaries(prefix: Path) -> list[Path]:
    return [*prefix.glob("bin/*"), *prefix.rglob("*.so")]


def toolchain_libraries(prefix: Path) -> list[Path]:
    """The toolchain's shared libraries that an installation loads, by the names it asks for."""
    paths = map(Path, re.findall(r"=> (/.*) \(0x", run("ldd", *binaries(prefix))))
    found = {path.name: path for path in paths if path.resolve().is_relative_to(TOOLCHAIN)}
    return [found[name] for name in sorted(found.keys() - LEFT_TO_THE_SYSTEM)]


def private_name(library: Path) -> str:
    """Under its own name, a library would lose to an older copy that Python had loaded."""
    return library.name.replace(".so", "-ingot.so", 1)


def check_libstdcxx_versions(binary: Path) -> None:
    needed = re.findall(TOO_NEW, run(f"{platform.machine()}-conda-linux-gnu-objdump", "-T", binary))
    if needed:
        sys.exit(f"{binary.name} needs {', '.join(needed)}; add that to cmake/older_libstdcxx.cpp")


def redirect(binary: Path, libraries: list[Path], *folders: Path) -> None:
    """Make `binary` load the private copies of `libraries`, and search `folders` for them."""
    check_libstdcxx_versions(binary)
    renames = [
        word for lib in libraries for word in ("--replace-needed", lib.name, private_name(lib))
    ]
    run("patchelf", *renames, binary)
    places = [f"$ORIGIN/{folder.relative_to(binary.parent, walk_up=True)}" for folder in folders]
    run("patchelf", "--force-rpath", "--set-rpath", ":".join(places), binary)


def copy_libraries(libraries: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for library in libraries:
        copy = Path(shutil.copy(library, folder / private_name(library)))
        run(f"{platform.machine()}-conda-linux-gnu-strip", "--strip-unneeded", copy)
        run("patchelf", "--set-soname", copy.name, copy)
        redirect(copy, libraries, folder)
