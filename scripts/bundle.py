"""Pack a relocatable bin/, include/, lib/ and python/. Use it through `./dev bundle`."""

import argparse
import hashlib
import io
import lzma
import re
import tarfile
import tempfile
from pathlib import Path

import licences
import relocate

PACKED_LIBRARIES = relocate.TOOLCHAIN / "var" / "bundle"


def archive(folder: Path, level: int, last: bool) -> bytes:
    """The folder's content as compressed tar records. Only the last part ends the archive."""
    records = io.BytesIO()
    with tarfile.open(fileobj=records, mode="w") as tar:
        for entry in sorted(folder.iterdir()):
            tar.add(entry, entry.name, filter=without_owner)
        end = None if last else records.tell()
    return lzma.compress(records.getbuffer()[:end], preset=level)


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    # A deep copy would take the member's whole archive with it.
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def packed_libraries(libraries: list[Path]) -> bytes:
    """The libraries are most of a bundle and rarely change, so they are compressed once."""
    digest = hashlib.sha256()
    for path in (*libraries, Path(relocate.__file__)):
        digest.update(path.read_bytes())
    cached = PACKED_LIBRARIES / f"{digest.hexdigest()}.xz"
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as name:
            relocate.copy_libraries(libraries, Path(name, "lib"))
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
        relocate.install(prefix)
        libraries = relocate.toolchain_libraries(prefix)
        licences.write(prefix / "licenses", libraries)
        # The linker now finds the libraries beside ours, and no longer in the toolchain.
        config = prefix / "lib" / "cmake" / "ingot" / "ingotConfig.cmake"
        config.write_text(re.sub(r".*-rpath-link.*\n", "", config.read_text()))
        for binary in relocate.binaries(prefix):
            relocate.redirect(binary, libraries, prefix / "lib")
        # xz streams may be joined end to end.
        output.write_bytes(packed_libraries(libraries) + archive(prefix, level=1, last=True))
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
