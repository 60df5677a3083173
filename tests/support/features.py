"""Small parts of the features suite."""

from zeromatrix.model.features import axes
from zeromatrix.model.records import Item


def only(*features):
    """The `only` of a suite with these features, and every other axis plain."""
    chosen = {axis: [] for axis in axes()}
    for axis, _, value in (word.partition("=") for text in features for word in text.split()):
        chosen[axis] = list(dict.fromkeys([*chosen[axis], value]))
    return chosen


def a_case(name, status="passed", cause="", **fields):
    wrong = {"error": "the update is off", "script": f"print({cause!r})\n" * (name == cause)} if cause else {}
    return Item(workload="features", name=name, status=status, cause=cause, **{**wrong, **fields})
