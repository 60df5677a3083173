"""Go needs evidence. These rows have no trace, and are held together by five figures of each step."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pairs import crashed, pair, result, verdict
from tests.support.stored import a_check, store
from tests.support.trajectories import conditions, steps
from zeromatrix.comparison.series import SERIES_NAMES
from zeromatrix.kinds.checks import TURNED_OFF
from zeromatrix.verdict.rules import judge

OTHER_DATA = "1 4 -2 5 0.7 4 1 4 -2 5 0.5 4"


def test_a_run_against_itself_has_no_finding():
    assert verdict(result(), gates={"memory": 1}).findings == []


@pytest.mark.parametrize("name", ["loss", "grad_norm", "used_norm", "update_norm"])
@pytest.mark.parametrize(("factor", "level"), [(0.25, "no-go"), (1.11, "no-go"), (1.03, "change"), (0.95, "change")])
def test_a_steady_difference_has_its_factor(name, factor, level):
    (finding,) = verdict(result(steps(**{name: factor}))).findings
    assert (finding.level, finding.factor, finding.part) == (level, factor, "training")
    assert SERIES_NAMES[name] in finding.text


@given(st.lists(st.floats(0.995, 1.005), min_size=6, max_size=6))
def test_rounding_is_no_finding(noise):
    assert verdict(result(steps(loss=noise, update_norm=noise))).findings == []


def test_one_step_is_enough_to_differ_and_the_gate_can_be_moved():
    new = result(steps(used_norm=[1, 1, 1, 0.8, 1, 1]))
    (finding,) = verdict(new).findings
    assert (finding.level, finding.difference.kind, finding.difference.step) == ("no-go", "gradient", 4)
    assert verdict(new, gates={"trajectory": 0.3}).outcome == "go"
    off = verdict(new, gates={"trajectory": "off"})
    assert off.outcome == "go" and "trajectory" in [each.what for each in off.unchecked]


@pytest.mark.parametrize("gate", [0.1, "off"])
@pytest.mark.parametrize(
    ("lr", "outcome"), [("0.001 0.001", "go"), ("0.001 0.002", "no-go"), ("0.00105", "no-go"), ("0", "no-go")]
)
def test_every_groups_rate_counts(lr, outcome, gate):
    assert verdict(result(steps(lr=lr)), gates={"trajectory": gate}).outcome == outcome


@pytest.mark.parametrize("in_upgrade", [True, False])
@pytest.mark.parametrize(
    ("changed", "why"),
    [
        ({"weights": "other"}, "different weights"),
        ({"data": OTHER_DATA}, "input x has different data from step 3"),
        ({"random": "1 9 3 4 5 6"}, "different random numbers from step 2"),
    ],
)
def test_what_did_not_run_alike_is_never_go(changed, why, in_upgrade):
    for factor in (1, 2):
        new = result(steps(loss=[1, 1, *[factor] * 4]), conditions(**changed))
        (finding,) = verdict(new, in_upgrade=in_upgrade).findings
        assert finding.level == "could-not-tell" and why in finding.text
    assert verdict(result(steps(lr="0.002"), conditions(**changed))).outcome == "no-go"


def test_dropout_that_has_stopped_is_a_change_of_training_and_not_of_randomness():
    assert verdict(result(steps(loss=0.5), conditions(random="0 0 0 0 0 0"))).outcome == "no-go"


@pytest.mark.parametrize(
    ("fixed", "new", "outcome"),
    [
        ("settings", result(steps(grad_norm=4)), "go"),
        ("gradients", result(steps(used_norm=2, loss=[1, 2, 2, 2, 2, 2])), "go"),
        ("gradients", result(steps(used_norm=2, lr="0.01")), "no-go"),
        ("gradients", result(steps(used_norm=2), conditions(weights="other")), "could-not-tell"),
        ("gradients", result(steps(used_norm=2), conditions(data=OTHER_DATA)), "could-not-tell"),
        ("gradients", result(steps(used_norm=2, loss=1.02)), "could-not-tell"),
        ("gradients", result(steps(used_norm=2)[:3]), "no-go"),
        ("update", result(steps(used_norm=2)), "no-go"),
        ("update", result(steps(loss=[1, 1, 1, 2, 2, 2])), "could-not-tell"),
        ("resume", result(steps(grad_norm=4)), "no-go"),
    ],
)
def test_a_fix_excuses_only_what_it_explains(fixed, new, outcome):
    assert verdict(new, old=result(failing=[fixed])).outcome == outcome


def test_an_old_that_crashes_leaves_nothing_to_compare():
    found = verdict(result(), old=crashed())
    assert (found.outcome, found.of_part("training")) == ("could-not-tell",) * 2
    assert "OLD didn't train" in found.ranked[0].text


def test_a_known_crash_on_both_sides_is_allowed_beside_a_row_that_trains():
    known = pair(crashed("xfailed"), crashed("xfailed"))
    assert (judge([known]).outcome, judge([known, pair(result())]).outcome) == ("could-not-tell", "go")


def test_a_run_that_ends_early_is_no_go_and_one_that_the_probe_prolongs_is_not():
    (finding,) = verdict(result(steps()[:3])).findings
    assert (finding.level, finding.difference.kind) == ("no-go", "length")
    assert verdict(result(steps()[:4], steps=4), old=result(steps=4)).outcome == "go"


def test_unchecked_gradients_cannot_tell_unless_the_user_has_turned_the_check_off():
    unchecked = result(skipped=["gradients"])
    assert verdict(unchecked, old=unchecked).of_part("training") == "could-not-tell"
    off = unchecked._replace(checks=[a_check("gradients", "skipped", detail=TURNED_OFF), *unchecked.checks[1:]])
    assert verdict(off, old=off).outcome == "go"


@pytest.mark.parametrize(
    ("allow", "new", "outcome"),
    [
        ("settings:lr", result(steps(lr="0.00105", update_norm=1.05)), "go"),
        ("settings:lr", result(steps(lr="0.01", update_norm=10)), "no-go"),
        ("settings:eps", result(steps(lr="0.00105")), "no-go"),
        ("data", result(steps(loss=2), conditions(data=OTHER_DATA)), "no-go"),
        ("data", result(steps(loss=[1, 1, 2, 2, 2, 2]), conditions(data=OTHER_DATA)), "go"),
        ("start", result(steps(loss=2), conditions(weights="other")), "go"),
        ("start", result(steps(lr="0.01"), conditions(weights="other")), "no-go"),
        ("length", result(steps()[:3]), "go"),
    ],
)
def test_what_is_allowed_excuses_only_itself_and_its_effects(allow, new, outcome):
    assert verdict(new, gates={"allow": allow}).outcome == outcome


def without(name):
    return lambda side: side._replace(steps=[step.changed(**{name: None}) for step in side.steps])


def skipping(name):
    def skip(side):
        return side._replace(checks=[a_check(name, "skipped") if each.name == name else each for each in side.checks])

    return skip


def scaled(name, factor):
    def scale(side):
        known = [step for step in side.steps if getattr(step, name) is not None]
        return side._replace(
            steps=[step.changed(**{name: getattr(step, name) * factor}) for step in known] or side.steps
        )

    return scale


def under(**changed):
    def change(side):
        return side._replace(
            conditions=[each.changed(value=changed.get(each.kind, each.value)) for each in side.conditions]
        )

    return change


LOSSES_OF_EVIDENCE = [
    lambda side: crashed(),
    lambda side: side._replace(steps=[]),
    lambda side: side.with_row(status="error"),
    lambda side: side._replace(conditions=[]),
    *map(without, ("loss", "grad_norm", "used_norm", "update_norm")),
    *map(skipping, ("gradients", "update")),
]
DIFFERENCES = [
    lambda side: side._replace(steps=side.steps[:3]),
    lambda side: side._replace(steps=[step.changed(lr="0.01") for step in side.steps]),
    lambda side: side.with_row(dtype="fp32"),
    under(weights="other"),
    under(data=OTHER_DATA),
    under(random="9 9 9 9 9 9"),
    *(scaled(name, 1.5) for name in ("loss", "grad_norm", "used_norm", "update_norm")),
]


@settings(max_examples=1500)
@given(
    st.sampled_from([(), ["gradients"], ["update"], ["settings"]]),
    st.lists(
        st.tuples(st.just([1]), st.sampled_from(DIFFERENCES))
        | st.tuples(st.sampled_from([[0], [1], [0, 1]]), st.sampled_from(LOSSES_OF_EVIDENCE)),
        max_size=4,
    ),
    st.booleans(),
)
def test_less_evidence_or_another_difference_never_turns_a_verdict_into_go(old_fails, changes, in_upgrade):
    sides, outcomes = [result(failing=old_fails), result()], []
    for changed, change in changes:
        sides = [change(side) if at in changed else side for at, side in enumerate(sides)]
        outcomes.append(verdict(sides[1], sides[0], in_upgrade=in_upgrade).outcome == "go")
    assert outcomes == sorted(outcomes, reverse=True)


def test_a_row_whose_training_was_not_checked_has_not_passed(work):
    why = "zeromatrix can't follow the weights of MiCS"
    checks = [a_check("leak"), *(a_check(name, "skipped", detail=why) for name in ("gradients", "update"))]
    work.write("train.py", "")
    work.matrix({"old": ["a"], "new": ["b"]}, workloads={"mlp": {"script": "train.py"}})
    for stack in ("old", "new"):
        store(work, f"cpu-zero2({stack})", checks=checks)
    assert "its training was not checked" in work.run("report", expect=3).out
    assert work.run("compare", "old", "new", "--json", expect=3).json["parts"]["training"] == "could-not-tell"


@pytest.mark.parametrize(("figure", "code"), [(0.01, 0), (0.2, 3)])
def test_a_pass_of_gradients_under_the_limit_that_grew_counts_only_if_it_was_small(work, figure, code):
    work.write("train.py", "")
    work.matrix({"old": ["a"]}, workloads={"mlp": {"script": "train.py"}})
    store(work, "cpu-zero2(old)", checks=[a_check("update"), a_check("gradients", version=1, figure=figure)])
    work.run("compare", "old", "old", expect=code)


@pytest.mark.parametrize(
    ("allow", "message"), [("setings", "did you mean 'settings'"), ("settings:", "lacks a name"), ("loss:x", "no name")]
)
def test_a_wrong_allowance_names_the_cause(work, allow, message):
    work.matrix({"one": ["a"]}, gates={"allow": [allow]})
    assert message in work.run("list", expect=2).err
    assert message in work.run("upgrade", "one", "one", "--allow", allow, expect=2).err
