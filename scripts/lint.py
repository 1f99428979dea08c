"""Run clang-format, clang-tidy, ruff and mypy. Use it through `./dev lint` or `./dev format`."""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
# Inside the toolchain, so that checkouts which share it share these results as well.
CLEAN_RESULTS = Path(sys.prefix) / "var" / "clang-tidy"
CPP_SUFFIXES = {".cpp", ".h", ".cuh"}
PYTHON_SUFFIXES = {".py", ".pyi"}


def source_files(paths: list[Path]) -> list[Path]:
    """The files under `paths` that git tracks or would track."""
    command = ["git", "ls-files", "-zco", "--exclude-standard", *map(os.path.realpath, paths)]
    names = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [ROOT / name for name in names.split("\0") if (ROOT / name).is_file()]


def passes(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def fingerprint(command: list[str]) -> str:
    """A hash of all that clang-tidy's verdict on one compile command depends on."""
    flags = [*command[: command.index("-o")], command[-1]]
    # -MM leaves out system headers; environment.yml stands in for those.
    rule = subprocess.run([*flags, "-MM"], cwd=BUILD, stdout=subprocess.PIPE, text=True).stdout
    headers = shlex.split(rule.replace("\\\n", ""))[1:]
    digest = hashlib.sha256(" ".join(flags).replace(str(ROOT), "").encode())
    for path in ("../.clang-tidy", "../environment.yml", command[-1], *headers):
        digest.update((BUILD / path).read_bytes())
    return digest.hexdigest()


def tidy(command: list[str]) -> bool:
    """Check the file that `command` compiles, unless it has passed as it stands."""
    stamp = CLEAN_RESULTS / fingerprint(command)
    if stamp.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p", BUILD, "--extra-arg=-w", command[-1]],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0:
        print(result.stdout, flush=True)
        return False
    stamp.touch()
    return True


def tidy_all(files: list[Path], jobs: int) -> bool:
    """Headers are checked through the files that include them."""
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = [shlex.split(e["command"]) for e in entries if Path(e["file"]) in files]
    CLEAN_RESULTS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(jobs) as pool:
        return all(list(pool.map(tidy, commands)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders; all by default")
    parser.add_argument("--format", action="store_true", help="rewrite the files; check nothing")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    for path in args.paths:
        if not path.exists():
            parser.error(f"{path} does not exist")

    files = source_files(args.paths)
    cpp = [file for file in files if file.suffix in CPP_SUFFIXES]
    python = [file for file in files if file.suffix in PYTHON_SUFFIXES]
    typed = [file for file in python if not file.is_relative_to(ROOT / "tests")]
    verdicts = {}
    if cpp and args.format:
        verdicts["clang-format"] = passes("clang-format", "-i", *cpp)
    elif cpp:
        verdicts["clang-format"] = passes("clang-format", "--dry-run", "--Werror", *cpp)
        verdicts["clang-tidy"] = tidy_all(cpp, args.jobs)
    if python and args.format:
        verdicts["ruff check"] = passes("ruff", "check", "-q", "--select=I", "--fix", *python)
        verdicts["ruff format"] = passes("ruff", "format", "-q", *python)
    elif python:
        verdicts["ruff check"] = passes("ruff", "check", "-q", *python)
        verdicts["ruff format"] = passes("ruff", "format", "-q", "--check", *python)
    if typed and not args.format:
        verdicts["mypy"] = passes("mypy", "--no-error-summary", *typed)

    failed = [tool for tool, passed in verdicts.items() if not passed]
    print(f"failed: {', '.join(failed)}" if failed else f"{len(cpp) + len(python)} files are clean")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
