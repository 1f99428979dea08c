"""The bundle and the wheel, unpacked elsewhere and imported after other native packages."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from vision_models import command

ROOT = Path(__file__).parents[2]
MAIN_JOB = """
import numpy, onnx, onnxruntime, ingot, sys
from ingot import vision
engine = ingot.load(ingot.build(sys.argv[1] + "/shapes.onnx", device="cpu").serialize())
assert vision.Model(engine).segment(sys.argv[1] + "/picture.jpg").max() == 3
assert len({line.split()[-1] for line in open("/proc/self/maps") if "libstdc++" in line}) == 1
print(ingot.__file__)
"""


@pytest.mark.skipif(not (ROOT / "build/build.ninja").exists(), reason="needs a build folder")
@pytest.mark.parametrize(
    ("script", "target", "site", "program"),
    [
        ("bundle.py", "out/ingot.tar.xz", "python", "bin/ingot"),
        ("make_wheel.py", "out", ".", "ingot/bin/ingot"),
    ],
)
def test_runs_the_main_job(tmp_path, script, target, site, program):
    (tmp_path / "out").mkdir()
    command(tmp_path, sys.executable, ROOT / "scripts" / script, target)
    (package,) = (tmp_path / "out").iterdir()
    unpacker = "zipfile" if package.suffix == ".whl" else "tarfile"
    command(tmp_path, sys.executable, "-m", unpacker, "--extract", package, ".")
    printed = subprocess.check_output(
        [sys.executable, "-c", MAIN_JOB, ROOT / "examples/shapes"],
        env={**os.environ, "PYTHONPATH": str(tmp_path / site)},
        text=True,
    )
    assert printed.startswith(str(tmp_path))
    (tmp_path / program).chmod(0o755)  # Python's zipfile drops the mode.
    assert command(tmp_path, tmp_path / program, "--version").stdout.startswith("ingot ")
    assert sys.prefix not in command(tmp_path, "ldd", tmp_path / program).stdout
