"""What is read from the machine: pip's configuration, its Pythons and its compiler."""

import subprocess
import sys

import pytest

from tests.support.workspace import finish
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.environment import pip_config
from zeromatrix.environment.variables import compiler

FOLDED = "::group::Log\n::stop-commands::ab\n::ab::\n::endgroup::"


@pytest.mark.parametrize(("written", "program"), [("", "c++"), (" \t", "c++"), ("clang++ -m64", "clang++")])
def test_the_compiler(written, program):
    assert compiler({"CXX": written}) == program


def test_doctor_takes_a_blank_cxx_for_unset(work):
    work.matrix({"one": ["torch"]})
    found = {each["subject"]: each["text"] for each in work.run("doctor", "--json", env={"CXX": " "}).json}
    assert "c++" in found["compiler"]


@pytest.mark.parametrize("chosen", ["chosen.conf", "missing.conf"])
def test_pips_settings_are_those_that_pip_gets(work, monkeypatch, chosen):
    files = ["shared/pip/pip.conf", "home/.pip/pip.conf", "user/pip/pip.conf", "chosen.conf"]
    for rank, file in enumerate(files):
        keys = "".join(f"Key_{later} = from {file} 100%\n" for later in range(rank, len(files)))
        work.write(file, f"[global]\n{keys}" + ("[install]\nkey-3 = for install" if rank == 0 else ""))
    places = {"XDG_CONFIG_DIRS": "shared", "HOME": "home", "XDG_CONFIG_HOME": "user", "PIP_CONFIG_FILE": chosen}
    for name, place in places.items():
        monkeypatch.setenv(name, str(work.folder / place))
    monkeypatch.setenv("PIP_KEY_0", "from a variable")
    monkeypatch.setenv("PIP_KEY_1", "")  # pip passes over an empty value
    # Not `pip config list`, which newer releases sort by file and not by precedence.
    asked = {"key-1": "global.key-1", "key-2": "global.key-2", "key-3": "install.key-3", "key-0": ":env:.key-0"}
    ask = "import sys; from pip._internal.configuration import Configuration as C; c = C(False); c.load(); "
    ask += "print(*map(c.get_value, sys.argv[1:]), sep='\\n')"
    answers = subprocess.check_output([sys.executable, "-c", ask, *asked.values()], text=True).splitlines()
    expected = dict(zip(asked, answers, strict=True))
    assert expected.items() <= pip_config.settings().items()


def test_a_broken_pip_configuration_is_named_and_not_quoted(work, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", str(work.write("pip.conf", "index-url = https://me:s3cr3t@h.invalid")))
    with pytest.raises(CouldNotTell, match=r"pip\.conf") as raised:
        pip_config.settings()
    assert "s3cr3t" not in str(raised.value)


@pytest.mark.parametrize("text", [f"{FOLDED}\nTraceback", f"Traceback\n{FOLDED}", f"{FOLDED}\nTraceback\n{FOLDED}"])
def test_the_tests_see_a_traceback_beside_a_folded_log(work, text):
    work.write("talk.py", f"print({text!r})")
    with pytest.raises(AssertionError, match="Traceback"):
        finish(work.start(module="talk"))
