"""The bundle and the wheel, used from elsewhere and with nothing of the toolchain on the path."""

import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from runtime_models import perceptron, save
from vision_models import command, mirror

ROOT = Path(__file__).parents[2]
SHAPES = ROOT / "examples/shapes"
MAIN_JOB = """
import numpy, onnx, onnxruntime, ingot, sys
from ingot import vision
engine = ingot.load(ingot.build(sys.argv[1] + "/shapes.onnx", device="cpu").serialize())
assert vision.Model(engine).segment(sys.argv[1] + "/picture.jpg").max() == 3
assert len({line.split()[-1] for line in open("/proc/self/maps") if "libstdc++" in line}) == 1
print(ingot.__file__)
"""

pytestmark = [
    pytest.mark.skipif(not (ROOT / "build/build.ninja").exists(), reason="needs a build folder"),
    pytest.mark.unsanitized,
]


def assert_runs_the_main_job(site, program):
    variables = {
        "PATH": os.defpath,
        "PYTHONPATH": str(site),
        "INGOT_CACHE_DIR": str(site / "cache"),
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", MAIN_JOB, SHAPES], env=variables, text=True
    )
    assert printed.startswith(str(site))
    line = [
        program,
        "segment",
        SHAPES / "shapes.onnx",
        SHAPES / "picture.jpg",
        "-o",
        site / "a.png",
    ]
    subprocess.run([*line, "--device", "cpu"], env=variables, check=True)
    assert (site / "a.png").exists()


def assert_is_self_contained(program, licences):
    assert sys.prefix not in command(licences, "ldd", program).stdout
    listed = [
        line.split()[0] for line in (licences / "THIRD-PARTY.txt").read_text().splitlines()[2:]
    ]
    assert {"libhwy", "libjpeg-turbo", "libprotobuf-static", "nanobind"} <= set(listed)
    assert all(any((licences / name).iterdir()) for name in listed)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    command(folder, sys.executable, ROOT / "scripts/bundle.py", "ingot.tar.xz")
    assert (folder / "ingot.tar.xz").stat().st_size < 30e6
    shutil.unpack_archive(folder / "ingot.tar.xz", folder, filter="tar")
    return folder


def test_bundle(bundle):
    assert_runs_the_main_job(bundle / "python", bundle / "bin/ingot")
    assert_is_self_contained(bundle / "bin/ingot", bundle / "licenses")


def test_the_systems_compiler_builds_against_the_bundle(bundle, tmp_path):
    if not (compiler := shutil.which("g++", path=os.defpath)):
        pytest.skip("the system has no g++")
    assert sys.prefix not in (bundle / "lib/cmake/ingot/ingotConfig.cmake").read_text()
    settings = (f"-DCMAKE_PREFIX_PATH={bundle}", f"-DCMAKE_CXX_COMPILER={compiler}")
    command(tmp_path, "cmake", "-G", "Ninja", "-S", ROOT / "examples/fcn", "-B", ".", *settings)
    command(tmp_path, "cmake", "--build", ".")
    command(tmp_path, "./segment", mirror(tmp_path / "m.onnx"), SHAPES / "picture.jpg", "out.ppm")
    assert (tmp_path / "out.ppm").read_bytes().startswith(b"P6")


def test_pip_installs_the_source_tree(tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_TOOLCHAIN", sys.prefix)
    options = ("--no-deps", "--no-index", "--no-cache-dir", "--target", tmp_path)
    command(tmp_path, sys.executable, "-m", "pip", "install", *options, ROOT)
    assert_runs_the_main_job(tmp_path, tmp_path / "bin/ingot")
    (info,) = tmp_path.glob("*.dist-info")
    assert_is_self_contained(tmp_path / "ingot/bin/ingot", info / "licenses")
    assert any(
        "nvrtc" in need and "cuda" in need.split(";")[-1]
        for need in metadata.Distribution.at(info).requires
    )


def test_the_examples_of_the_cpp_page_run(tmp_path):
    page = (ROOT / "docs/cpp.md").read_text()
    first, *rest = re.findall(r"```cpp\n(.*?)```", page, re.DOTALL)
    includes, start = first.split("\n\n", 1)
    own = "void* stream = nullptr; auto held = engine.to_device(x); void* x_on_gpu = held.data();"
    (tmp_path / "main.cpp").write_text(
        f"{includes}\nint main() {{ {start} {own} {''.join(rest)} }}"
    )
    save(perceptron(), tmp_path / "model.onnx")
    compiler, library = f"{platform.machine()}-conda-linux-gnu-g++", ROOT / "build/lib"
    options = ("-std=c++20", f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}")
    command(tmp_path, compiler, "main.cpp", *options, "-lingot", "-Wl,--allow-shlib-undefined")
    command(tmp_path, "./a.out")
    assert (tmp_path / "model.ingot").exists()
