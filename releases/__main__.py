"""Tries the catalogue's cases on the releases of DeepSpeed that it lacks, and writes it and its page anew."""

import argparse
import sys
from pathlib import Path

from releases import entries, measure, page
from zeromatrix.base.errors import UsageError, ZeromatrixError, suggest
from zeromatrix.faults import catalogue

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "results" / "releases"


def main() -> None:
    parser = argparse.ArgumentParser("nox -s releases --", description=__doc__)
    parser.add_argument("--search", nargs="+", default=[], help="first add the causes that the suite finds on these")
    parser.add_argument("--again", nargs="+", default=[], help="also measure these, though the catalogue has them")
    options = parser.parse_args()
    known, releases = catalogue.read(catalogue.DATA), measure.released(WORK)
    for release in {*options.search, *options.again} - set(releases):
        raise UsageError(f"no release {release!r} from {measure.OLDEST} on{suggest(release, releases)}")
    cases = {*known.suite.cases, *(measure.searched(WORK, options.search) if options.search else ())}
    # A new case must be tried on every release.
    done = set(known.suite.releases) - set(options.again) if cases == set(known.suite.cases) else set()
    wanted = [release for release in dict.fromkeys([*releases, *known.suite.releases]) if release not in done]
    sightings = measure.swept(WORK, wanted, cases) if wanted else []
    measured = {release: [each.item for each in sightings if each.release == release] for release in wanted}
    suite = entries.updated(known, cases, measured)
    suite.searched.update(dict.fromkeys(options.search, "every dtype"))
    unworded = [each for each in suite.faults if each.effect.startswith(entries.UNWORDED)]
    for entry in unworded:
        error = entry.effect.removeprefix(entries.UNWORDED)
        for sighting in [each for each in sightings if each.item.error == error][:1]:
            measure.confirm(sighting)
    (catalogue.DATA / catalogue.SUITE_FILE).write_text(entries.as_yaml(suite), encoding="utf-8")
    (ROOT / "docs" / "releases.md").write_text(page.render(catalogue.read(catalogue.DATA)), encoding="utf-8")
    if unworded:
        causes = "; ".join(each.cause for each in unworded)
        raise UsageError(f"write the `effect` of these in {catalogue.SUITE_FILE}, and run `nox -s generate`: {causes}")


try:
    main()
except ZeromatrixError as error:
    sys.exit(f"error: {error}")
