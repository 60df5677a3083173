"""One class for each kind of task. It says which tasks there are, runs one, and judges and sums up its result."""

from zeromatrix.kinds.features import FeaturesTask
from zeromatrix.kinds.hipify import HipifyTask
from zeromatrix.kinds.module import ModuleTask
from zeromatrix.kinds.ops import OpsTask
from zeromatrix.kinds.parity import ParityTask
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.unit import UnitTask
from zeromatrix.model.records import Row

KINDS: dict[str, type[RunnableTask]] = {
    kind.kind: kind for kind in (ModuleTask, ScriptTask, UnitTask, HipifyTask, OpsTask, FeaturesTask, ParityTask)
}


def kind_of(row: Row) -> type[RunnableTask]:
    """A row that stands in for a measurement, or that format 1 stored, doesn't name its kind."""
    return KINDS.get(row.kind or row.key.suite, ModuleTask)
