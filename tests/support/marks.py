"""Marks for single cases of a parametrized test."""

import pytest


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)
