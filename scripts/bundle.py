"""Pack a relocatable bin/, lib/ and python/. Use it through `./dev bundle`."""

import argparse
import hashlib
import io
import lzma
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
TOOLCHAIN = Path(sys.prefix).resolve()
PACKED_LIBRARIES = TOOLCHAIN / "var" / "bundle"


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def binaries(prefix: Path) -> list[Path]:
    return [*prefix.glob("bin/*"), *prefix.rglob("*.so")]


def toolchain_libraries(files: list[Path]) -> list[Path]:
    """The toolchain's shared libraries that `files` load, under the names they ask for."""
    paths = {Path(path) for path in re.findall(r"=> (/.*) \(0x", run("ldd", *files))}
    found = {path.name: path for path in paths if path.resolve().is_relative_to(TOOLCHAIN)}
    return [found[name] for name in sorted(found)]


def search_only(binary: Path, folder: Path) -> None:
    """Make `binary` look for its libraries in `folder`, wherever the two are moved."""
    relative = folder.relative_to(binary.parent, walk_up=True)
    run("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{relative}", binary)


def copy_libraries(libraries: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for library in libraries:
        copy = Path(shutil.copy(library, folder))
        run(f"{platform.machine()}-conda-linux-gnu-strip", "--strip-unneeded", copy)
        search_only(copy, folder)


def archive(folder: Path, level: int, last: bool) -> bytes:
    """The folder's content as compressed tar records. Only the last part ends the archive."""
    records = io.BytesIO()
    with tarfile.open(fileobj=records, mode="w") as tar:
        for entry in sorted(folder.iterdir()):
            tar.add(entry, entry.name, filter=without_owner)
        end = None if last else records.tell()
    return lzma.compress(records.getbuffer()[:end], preset=level)


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def packed_libraries(libraries: list[Path]) -> bytes:
    """The libraries are most of a bundle and rarely change, so they are compressed once."""
    identity = [(path.resolve(), path.stat().st_mtime_ns) for path in libraries]
    cached = PACKED_LIBRARIES / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.xz"
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as name:
            copy_libraries(libraries, Path(name, "lib"))
            packed = archive(Path(name), level=3, last=False)
            Path(name, "part").write_bytes(packed)
            Path(name, "part").replace(cached)
    return cached.read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, metavar="FILE.tar.xz")
    output = parser.parse_args().output
    if not output.name.endswith(".tar.xz"):
        parser.error(f"{output} does not end in .tar.xz")

    with tempfile.TemporaryDirectory() as name:
        prefix = Path(name)
        run("cmake", "--install", BUILD, "--prefix", prefix)
        libraries = toolchain_libraries(binaries(prefix))
        for binary in binaries(prefix):
            search_only(binary, prefix / "lib")
        # xz streams may be joined end to end.
        output.write_bytes(packed_libraries(libraries) + archive(prefix, level=1, last=True))
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
