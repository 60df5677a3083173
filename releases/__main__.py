"""Tries each known cause on DeepSpeed's releases, runs its script, and writes the page."""

import argparse
import sys
from pathlib import Path

from releases import measure, page
from zeromatrix.base.errors import UsageError, ZeromatrixError, suggest

ROOT = Path(__file__).resolve().parent.parent
CAUSES = ROOT / "releases" / "causes.txt"


def main() -> None:
    parser = argparse.ArgumentParser("nox -s releases --", description=__doc__)
    parser.add_argument("--search", nargs="+", default=[], help="first add the causes that the suite finds on these")
    parser.add_argument("--only", nargs="+", default=[], help="try just these releases; the page names the rest")
    parser.add_argument("--no-scripts", action="store_true", help="don't run the scripts; the page says so")
    options = parser.parse_args()
    work = ROOT / "results" / "releases"
    releases = measure.released(work)
    for release in {*options.search, *options.only} - set(releases):
        raise UsageError(f"no release {release!r} from {measure.OLDEST} on{suggest(release, releases)}")
    causes = set(CAUSES.read_text("utf-8").splitlines())
    if options.search:
        causes |= measure.searched(work, options.search)
        CAUSES.write_text("".join(f"{cause}\n" for cause in sorted(causes)), encoding="utf-8")
    tried = [release for release in releases if release in (options.only or releases)]
    faults = page.faults(measure.swept(work, tried, causes))
    for fault in [] if options.no_scripts else faults:
        measure.confirm(fault.example)
    (ROOT / "docs" / "releases.md").write_text(
        page.render(releases, tried, faults, not options.no_scripts), encoding="utf-8"
    )


try:
    main()
except ZeromatrixError as error:
    sys.exit(f"error: {error}")
