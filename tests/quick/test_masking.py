import base64

import pytest

from zeromatrix.base import secrets
from zeromatrix.base.text import displayed, markdown, one_line
from zeromatrix.kinds import figures
from zeromatrix.model.records import Key, Row
from zeromatrix.protocol.measurements import BreakLine, Compiling, Trained
from zeromatrix.protocol.state import RankState


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def test_a_password_is_masked_in_each_form_that_it_takes():
    secrets.remember_address("https://me:p%40ss-word@example.invalid/")
    header = base64.b64encode(b"me:p@ss-word").decode()
    assert one_line(f"p@ss-word p%40ss-word Basic {header} me") == "**** **** Basic **** me"


@pytest.mark.parametrize(("login", "shown"), [("user", "user"), ("t0ken" * 4, "****"), ("me:abc", "me:abc")])
def test_a_login_is_always_masked_in_an_address_and_elsewhere_only_if_it_is_a_token(login, shown):
    address = f"https://{login}@example.invalid/"
    secrets.remember_address(address)
    assert one_line(f"{address} {login}") == f"https://****@example.invalid/ {shown}"


@pytest.mark.parametrize(("name", "masked"), [("HF_TOKEN", True), ("DB_PASSWORD_2", True), ("TOKENIZER", False)])
def test_an_expanded_variable_is_masked_by_its_name(name, masked):
    assert secrets.expand(f"${{{name}}}/${{UNSET}}", {name: "value"}) == "value/${UNSET}"
    assert one_line("value") == ("****" if masked else "value")


def test_names_are_never_masked():
    for word in ("user", "forward", "mine"):
        secrets.remember_address(f"https://me:{word}@example.invalid/")
    line = BreakLine("break", "user", "mine.py", "forward", 3, "print of user", "print('user')", 1)
    trained = Trained(0.1, 1, Compiling(1, 1, 1, True, 0.1, [line], ""), [])
    (found,) = figures.read(Row.of(Key("cpu", "one", 2, "mine"), "passed"), [RankState(trained=trained)]).breaks
    assert (found.workload, found.owner, found.file, found.function) == ("mine", "user", "mine.py", "forward")
    assert (found.reason, found.source) == ("print of ****", "print('****')")
    assert displayed("mine user") == markdown("mine user") == "mine user"
