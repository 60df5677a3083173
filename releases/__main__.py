"""Finds causes in some releases, tries each on all of them, runs its script, and writes the page."""

import sys
from pathlib import Path

from releases import measure, page
from zeromatrix.base.errors import ZeromatrixError
from zeromatrix.cells.project import Project

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    work = ROOT / "results" / "releases"
    releases = measure.released(work)
    shipped = Project.load(ROOT / "matrix.yaml")
    causes = measure.surveyed(work) | {
        cause
        for stack in shipped.stacks
        for entry in stack.settings.known_failures or []
        for cause in entry.cause or []
    }
    sightings = measure.swept(work, releases, causes)
    faults = page.faults(sightings)
    for fault in faults:
        measure.confirm(fault.example)
    (ROOT / "docs" / "releases.md").write_text(page.render(releases, faults), encoding="utf-8")


try:
    main()
except ZeromatrixError as error:
    sys.exit(f"error: {error}")
