"""The `--device` option, and fixtures for calling Ingot as its users do."""

import json
import subprocess

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where Ingot runs")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INGOT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


class CommandLine:
    """Runs `ingot` in one folder, for one device."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device

    def __call__(self, *arguments, status=0, prelude=":"):
        """`prelude` is shell code that sets limits or variables."""
        line = [*map(str, arguments)]
        if "--device" not in line and len(line) > 1:
            line += ["--device", self.device]
        result = subprocess.run(
            ["bash", "-c", f'{prelude} && exec ingot "$@"', "ingot", *line],
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert result.returncode == status, result.stderr
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture
def command_line(tmp_path, device):
    return CommandLine(tmp_path, device)


@pytest.fixture
def graph_device(device, monkeypatch):
    """The device, taking pictures through a GPU's graphs even if it is the CPU."""
    monkeypatch.setenv("INGOT_SIMULATE_ROUNDING", "1")
    return device
