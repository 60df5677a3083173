"""Tries each known cause on every release, runs its script, and writes the page.

`nox -s releases -- RELEASE...` first runs the suite on those releases, and adds what it finds to causes.txt.
"""

import sys
from pathlib import Path

from releases import measure, page
from zeromatrix.base.errors import UsageError, ZeromatrixError, suggest

ROOT = Path(__file__).resolve().parent.parent
CAUSES = ROOT / "releases" / "causes.txt"


def main(searched: list[str]) -> None:
    work = ROOT / "results" / "releases"
    releases = measure.released(work)
    for release in set(searched) - set(releases):
        raise UsageError(f"no release {release!r} from {measure.OLDEST} on{suggest(release, releases)}")
    causes = set(CAUSES.read_text("utf-8").splitlines())
    if searched:
        causes |= measure.searched(work, searched)
        CAUSES.write_text("".join(f"{cause}\n" for cause in sorted(causes)), encoding="utf-8")
    faults = page.faults(measure.swept(work, releases, causes))
    for fault in faults:
        measure.confirm(fault.example)
    (ROOT / "docs" / "releases.md").write_text(page.render(releases, faults), encoding="utf-8")


try:
    main(sys.argv[1:])
except ZeromatrixError as error:
    sys.exit(f"error: {error}")
