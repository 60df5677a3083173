"""An address that is no working index, or that stalls, is never the stack's fault."""

import socket

import pytest

from tests.support.index import Index
from tests.support.machine import newest_versions


@pytest.fixture
def other():
    with Index() as served:
        yield served


@pytest.fixture
def silent():
    """A port that takes connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def ask_other(work, other, monkeypatch, role, wanted):
    """A stack that needs `wanted` from `other`."""
    variables = {"default": "PIP_INDEX_URL", "extra": "PIP_EXTRA_INDEX_URL", "find-links": "PIP_FIND_LINKS"}
    flat = role in ("flat", "find-links")
    url = f"{other.root}/flat/" if flat else other.url
    if role in variables:
        monkeypatch.setenv(variables[role], url)
        work.matrix({"one": [wanted]})
    else:
        work.matrix({"one": [{"index": "it", "packages": wanted}]}, indexes={"it": {"url": url, "flat": flat}})


def install_error(work, expect=3, **options):
    (row,) = work.run("run", "--install-only", "--json", expect=expect, **options).json
    assert (row["status"], row["phase"]) == ("error" if expect == 3 else "failed", "install")
    return row["error"]


@pytest.mark.parametrize(
    ("role", "outage"),
    [
        *((role, outage) for role in ("default", "extra", "tied") for outage in ("404", "login")),
        ("flat", "404"),
        ("flat", "login"),
        ("find-links", "login"),
        ("tied", "login for files"),
    ],
)
def test_an_index_that_is_out_of_order_is_an_error(work, index, other, monkeypatch, role, outage):
    index.add("torch", "1.0")
    other.add("torch", "2.0")
    other.outage = outage
    ask_other(work, other, monkeypatch, role, "torch==2.0")
    assert other.root in install_error(work)


def test_resume_tries_again_although_the_login_page_was_cached(work, index):
    index.add("torch", "1.0")
    index.outage = "login"
    work.matrix({"one": ["torch"]})
    install_error(work)
    index.outage = None
    work.run("run", "--install-only", "--resume")
    assert newest_versions() == {"torch": "1.0"}


@pytest.mark.parametrize("outage", ["404", "login"])
def test_a_wheel_url_that_gives_no_wheel_is_an_error(work, other, outage):
    url, other.outage = other.add("torch", "1.0"), outage
    work.matrix({"one": [url]})
    assert url in install_error(work)


def test_a_git_server_with_a_login_page_is_an_error(work, other):
    other.outage = "login"
    work.matrix({"one": [f"git+{other.root}/lib.git@main"]})
    assert f"{other.root}/lib.git" in install_error(work)


@pytest.mark.parametrize("role", ["extra", "tied", "flat"])
def test_a_working_index_that_lacks_the_package_fails(work, index, other, monkeypatch, role):
    index.add("setuptools", "80")
    other.add("unrelated", "1.0")
    other.front_page = True
    ask_other(work, other, monkeypatch, role, "torch==2.0")
    assert "torch" in install_error(work, expect=1)


def test_an_index_with_a_password_that_lacks_the_version_fails(work):
    with Index(password="s3cr3t/pw") as vendor:
        vendor.add("torch", "1.0")
        entries = [{"index": "it", "packages": "torch==2.0"}]
        work.matrix({"one": entries}, indexes={"it": vendor.with_password("s3cr3t%2Fpw")})
        assert "torch==2.0" in install_error(work, expect=1)


def test_a_stalled_download_names_its_index_and_is_not_waited_out_again_and_again(work, index, monkeypatch):
    monkeypatch.delenv("UV_HTTP_RETRIES")
    index.add("torch", "1.0")
    index.fault = "stall"
    work.matrix({"one": ["torch"]})
    config = work.write("pip.conf", "[global]\ntimeout = 1")
    assert index.url in install_error(work, env={"PIP_CONFIG_FILE": str(config)})
    assert "uv" in (log := (work.runs()[0] / "log.txt").read_text()) and log.count("pip install") == 1


@pytest.mark.parametrize(("scheme", "ref"), [("http", "main"), ("git", "main"), ("http", "a" * 40)])
def test_a_stalled_git_fetch_ends_and_names_its_address(work, silent, scheme, ref):
    work.matrix({"one": [f"lib @ git+{scheme}://{silent}/lib.git@{ref}"]})
    assert f"{silent}/lib.git" in install_error(work, env={"UV_HTTP_TIMEOUT": "1"})
    assert not work.processes()
