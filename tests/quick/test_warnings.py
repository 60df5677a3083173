"""A warning stands on the first screen and leaves a go, unless the gates say otherwise or the user has accepted it."""

import pytest

from tests.support.lab import Lab, made, side, verdict
from tests.support.traces import Run
from zeromatrix.kinds import checks
from zeromatrix.matrix.schema import KnownFailure
from zeromatrix.model.records import Check
from zeromatrix.pages import summary
from zeromatrix.pages.answers import parity as words
from zeromatrix.verdict.facts import Facts

WARNING = Check(workload="mlp", name="mode", status="warning", detail="dropout is off", cause="warning")
IDLE = Check(workload="mlp", name="targets", status="skipped", detail="no tokens", cause="does not apply")


def having(*more):
    result = Run().result()
    names = {check.name for check in more}
    return result._replace(checks=[*(check for check in result.checks if check.name not in names), *more])


def test_parity_counts_it_in_the_headline_and_strictly_is_no_go(tmp_path):
    lab = Lab(lambda side, changes: made(Run(), changes) if changes else having(WARNING))
    answer = lab.parity(side(), only=["stage"])
    report = words.report(answer, tmp_path)
    assert (answer.exit_code, report.headline.rpartition(", ")[2]) == (0, "with 1 warning")
    assert "Warnings" in [brief.label for brief in report.briefs]
    answer.strict.add(answer.results[0].row.key)
    assert (answer.exit_code, words.as_json(answer)["cause"]) == (1, "warning")
    assert words.report(answer, tmp_path).outcome == "no-go"


@pytest.mark.parametrize(("gate", "outcome"), [("show", "go"), ("fail", "no-go")])
@pytest.mark.parametrize("in_upgrade", [True, False])
def test_a_comparison_shows_it_and_says_whether_it_is_new(gate, outcome, in_upgrade):
    for old, already_there in ((having(), False), (having(WARNING), True)):
        judged = verdict(having(WARNING), old, gates={"warnings": gate}, in_upgrade=in_upgrade)
        (finding,) = (finding for finding in judged.findings if finding.reason == "warning")
        assert (judged.outcome, finding.already_there) == (outcome, already_there)


def test_a_known_failure_accepts_it_for_as_long_as_it_is_listed():
    accepted, notes = checks.judged(having(WARNING), [KnownFailure(check="mode", reason="on purpose")])
    assert (accepted.row.status, accepted.checks[-1].status, notes) == (
        "passed",
        "passed",
        ["known failure: on purpose"],
    )
    assert checks.judged(accepted, [])[0].checks[-1].status == "warning"


def test_a_baseline_keeps_it_as_a_pass():
    assert Facts.of(having(WARNING)).checks["mode"] == "passed"


def test_nothing_is_said_of_a_check_that_does_not_apply():
    result, _ = checks.judged(having(IDLE), [])
    assert "targets" not in [*result.row.not_checked.split(), *(check.name for check in summary.skipped(result))]
