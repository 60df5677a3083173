import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.index import Index
from tests.support.workspace import Workspace

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-real", action="store_true", help="leave out the tests that install real torch")
    parser.addoption("--no-preload", action="store_true", help="start a new interpreter for every command")
    parser.addoption("--full", action="store_true", help="add the other real stacks and the ladders")


def pytest_collection_modifyitems(config, items):
    left_out = {"real", "full"} if config.getoption("--no-real") else set() if config.getoption("--full") else {"full"}
    dropped = [item for item in items if left_out & {mark.name for mark in item.iter_markers()}]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def by_hand(monkeypatch, tmp_path):
    """No test sees the CI job, the nox session or the devices of the machine that it runs on."""
    for name in list(os.environ):
        if name == "CI" or (
            name.startswith(("GITHUB_", "NOX", "ZEROMATRIX_", "SLURM_")) and name != "ZEROMATRIX_CACHE"
        ):
            monkeypatch.delenv(name)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or every command compiles zeromatrix anew
    monkeypatch.setenv("ZEROMATRIX_DEVICE_ROOT", str(tmp_path / "machine"))
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "tests")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "tests@example.invalid")


@pytest.fixture
def index():
    with Index() as served:
        yield served


@pytest.fixture
def work(request, tmp_path_factory, tmp_path, monkeypatch, index):
    """A project with a cache of its own, whose default index is `index`: it can't start real work."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("ZEROMATRIX_CACHE", str(tmp_path / "my cache"))
    known_pythons = tmp_path_factory.getbasetemp() / "pythons"  # asking each Python of the machine takes seconds
    known_pythons.mkdir(exist_ok=True)
    (tmp_path / "my cache").mkdir()
    (tmp_path / "my cache/pythons").symlink_to(known_pythons)
    return Workspace(tmp_path / "my projé", preload=not request.config.getoption("--no-preload"))


@pytest.fixture
def real(request, tmp_path, monkeypatch):
    """A project that installs from the user's own index, into the user's own cache."""
    if request.config.getoption("--full"):  # each worker leases its own cores, or most of the time one would wait
        monkeypatch.setenv("SLURMD_NODENAME", f"tests-{os.environ.get('PYTEST_XDIST_WORKER')}")
    return Workspace(tmp_path / "my projé")
