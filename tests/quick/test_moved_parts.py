"""A library that has moved a part which the probe relies on is not supported yet. That is no fault of the stack's."""

import importlib
import sys

import pytest

from probe.base.patching import wrap, wrap_required
from probe.base.stops import Stop, blaming_the_stack


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "newest.py").write_text("__version__ = '9.0'\nclass Loader:\n    def draw(self, count, seed=0): pass")
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("newest")
    del sys.modules["newest"]


def stop_of(call):
    with pytest.raises(Stop) as stopped, blaming_the_stack():
        call()
    return stopped.value.status, str(stopped.value).startswith("this release is not supported yet: newest 9.0 ")


def test_a_function_that_is_gone(library):
    assert stop_of(lambda: wrap_required(library.Loader, "_next_index", print)) == ("error", True)


def test_a_function_with_a_new_argument(library):
    wrap(library.Loader, "draw", lambda draw, loader, count: draw(loader, count))
    assert stop_of(lambda: library.Loader().draw(1, seed=2)) == ("error", True)


def test_the_workloads_own_use_of_what_is_gone_still_fails(library):
    wrap(library.Loader, "draw", lambda draw, loader, count: draw(loader, count))
    assert stop_of(lambda: library.Loader().draw(1, shuffle=True)) == ("failed", False)
    assert stop_of(lambda: library.Loader.gone) == ("failed", False)
