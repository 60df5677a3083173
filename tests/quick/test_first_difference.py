"""The comparison of two traces: what counts as a difference, which one is the first, and what excuses it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.lab import judged
from tests.support.rows import crashed
from tests.support.stored import store
from tests.support.traces import SIZES, STEPS, Run, drawn, marks
from zeromatrix.comparison import start
from zeromatrix.comparison.compare import compare
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.model.reasons import Reason

Q, NORM = "layers.0.q.weight", "layers.0.norm.weight"
ROUNDED = Run(noise=0.012, rounding="new")


def off(share, *names, steps=range(99)):
    def hook(name, step, values):
        return values + share * drawn(len(values), "off", name, step) * (step in steps and name in (names or [name]))

    return hook


def times(factor, since=0):
    return lambda name, step, values: values * (factor if step >= since else 1)


def shuffled(name, step, tokens):
    return (drawn(200, "other", step) * 20).astype(int)


def masked(name, step, tokens):
    return np.where((np.arange(len(tokens)) < 3) & (name == "labels"), -100, tokens)


def padded(name, step, tokens):
    return np.concatenate([tokens, [0] * 5])


def first(verdict):
    found = verdict.ranked[0]
    return found.level, found.difference and (found.difference.kind, found.difference.name, found.difference.step)


def test_two_runs_that_are_the_same_need_no_further_run():
    verdict, asked = judged(Run())
    assert (verdict.findings, asked) == ([], [])


@pytest.mark.parametrize("number", range(20))
def test_rounding_of_twice_the_nudges_size_is_no_difference(number):
    verdict, asked = judged(Run(noise=0.017, rounding=str(number)))
    assert (verdict.outcome, asked) == ("go", ["old+nudged"])


FAULTS = {
    "a loaded weight": (Run(start=off(0.05, Q)), ("start", Q, 1)),
    "another initialisation": (Run(replaced={Q: 2 * drawn(1500, "own")}), ("start", Q, 1)),
    "a weight less": (Run(tensors={name: [name] for name in SIZES if name != NORM}), ("start", NORM, 1)),
    "a longer mask": (Run(tokens=masked), ("data", "labels", 1)),
    "decay": (Run(settings={"weight_decay": 0.0}), ("settings", "weight_decay", 1)),
    "beta2": (Run(settings={"betas": [0.9, 0.998]}), ("settings", "betas", 1)),
    "rate": (Run(rate=times(1.001)), ("settings", "lr", 1)),
    "clipping": (Run(engine={"clipping": [0.0] * STEPS}), ("settings", "gradient_clipping", 1)),
    "a later rate": (Run(rate=times(0.99, since=30)), ("schedule", "", 30)),
    "a layer": (
        replace(ROUNDED, gradient=off(0.1), output=off(0.2, "layers.0.norm", "layers.0.q", "layers.0", "")),
        ("forward", "layers.0.norm", 1),
    ),
    "code between layers": (
        replace(ROUNDED, gradient=off(0.1), output=off(0.2, "layers.0", "")),
        ("forward", "layers.0", 1),
    ),
    "the loss": (replace(ROUNDED, loss=times(1.2), gradient=off(0.3)), ("loss", "", 1)),
    "one small tensor": (replace(ROUNDED, gradient=off(0.15, NORM)), ("gradient", NORM, 1)),
    "one wild step": (replace(ROUNDED, gradient=off(1.0, Q, steps=[4])), ("gradient", Q, 4)),
    "every other step": (replace(ROUNDED, gradient=off(0.15, NORM, steps=[2, 4, 6])), ("gradient", NORM, 2)),
    "a slight one in fp32": (Run(dtype="float32", gradient=off(1e-3, Q)), ("gradient", Q, 1)),
    "the optimizer's gradient": (replace(ROUNDED, optimizer_gradient=off(0.2, Q)), ("gradient", Q, 1)),
    "an update": (replace(ROUNDED, update=off(0.5, Q)), ("update", Q, 1)),
    "an early end": (Run(steps=range(1, 4)), ("length", "", 4)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named_by_its_cause(name):
    new, difference = FAULTS[name]
    assert first(judged(new)[0]) == ("no-go", difference)


@pytest.mark.parametrize(("hook", "kind"), [("gradient", "gradient"), ("update", "update")])
def test_a_size_that_is_off_by_less_than_the_noise_shows(hook, kind):
    (finding,) = judged(replace(ROUNDED, **{hook: times(1.02)}))[0].findings
    assert (finding.level, finding.difference.kind, finding.factor) == ("no-go", kind, 1.02)


def test_a_steady_factor_stands_beside_a_tensor_only_if_it_is_that_tensors():
    def uneven(name, step, values):
        return values / (16 if name == Q else 4)

    one, every = (judged(Run(gradient=hook))[0].ranked[0].text for hook in (uneven, times(0.25)))
    assert ", a steady factor" not in one and "The whole model's norm differs by a steady factor of 0.2" in one
    assert ", a steady factor of 0.25" in every and "The whole model's norm" not in every


def test_a_schedule_that_was_not_simulated_is_beyond_the_runs_reach():
    run = Run(engine={"schedule_cut": "no scheduler was found"}, header={"planned_steps": STEPS}).result()
    (note,) = compare(run, run, Excuses(), {}).not_compared
    assert (note.reason, note.is_beyond_reach) == ("no scheduler was found", True)


def test_a_burst_that_passes_is_no_difference():
    assert judged(replace(ROUNDED, gradient=off(0.08, Q, steps=[3])))[0].outcome == "go"


def test_a_tensor_without_a_true_gradient_holds_only_rounding():
    def residue(size, key):
        return lambda name, step, values: size * drawn(len(values), key, step) if name == NORM else values

    nudged = replace(ROUNDED, rounding="nudged", gradient=residue(1e-3, "nudged"))
    new, old = replace(ROUNDED, gradient=residue(2e-2, "new")), Run(gradient=residue(1e-3, "old"))
    assert judged(new, old, nudged=lambda _: nudged)[0].outcome == "go"


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({}, "go"),
        ({"update": times(1.03)}, "no-go"),
        ({"loss": times(1.2), "gradient": times(1.2)}, "no-go"),
        ({"gradient": lambda *given: 1.03 * off(0.2, Q)(*given)}, "no-go"),
    ],
)
def test_a_steady_factor_is_a_change_only_within_the_gate_and_with_the_same_updates(changes, outcome):
    verdict, _ = judged(replace(ROUNDED, **{"loss": times(1.03), "gradient": times(1.03), **changes}))
    assert verdict.outcome == outcome and (outcome == "no-go" or verdict.findings[0].factor == 1.03)


def test_noise_that_would_hide_a_fault_cannot_tell():
    noisy = Run(dtype="float32", noise=0.2, rounding="new")
    verdict, _ = judged(noisy, nudged=lambda run: replace(run, noise=0.2))
    assert (verdict.outcome, verdict.ranked[0].reason) == ("could-not-tell", Reason.TOO_NOISY)


def test_no_gradient_of_a_chaotic_run_is_evidence():
    verdict, _ = judged(Run(dtype="float32", gradient=off(30.0)), nudged=lambda run: replace(run, gradient=off(1.5)))
    assert (verdict.outcome, verdict.ranked[0].reason) == ("could-not-tell", Reason.TOO_NOISY)


def test_without_a_nudged_run_the_distance_is_shown_and_not_judged():
    verdict, _ = judged(ROUNDED, lacking=["old+nudged"])
    assert verdict.outcome == "could-not-tell" and "was not judged" in verdict.ranked[0].text
    assert judged(Run(gradient=times(2)), lacking=["old+nudged"])[0].outcome == "no-go"


def test_other_samples_cannot_tell_and_another_form_is_left_to_the_gradients():
    verdict, _ = judged(Run(tokens=shuffled, gradient=off(1.0)))
    assert verdict.outcome == "could-not-tell" and "shuffling" in verdict.ranked[0].text
    assert first(judged(replace(ROUNDED, tokens=padded))[0]) == ("change", None)
    assert first(judged(replace(ROUNDED, tokens=padded, gradient=off(0.3)))[0]) == ("no-go", ("data", "input_ids", 1))


@pytest.mark.parametrize("change", [{"tokens": shuffled, "gradient": off(1.0)}, {"rate": times(2)}])
def test_what_differs_in_olds_second_run_too_says_nothing_of_new(change):
    verdict, _ = judged(Run(**change), nudged=lambda run: replace(run, **change))
    assert verdict.outcome == "could-not-tell" and "a second run of OLD differs" in verdict.ranked[0].text


@pytest.mark.parametrize(("old_draws", "new_draws", "outcome"), [(1, 1, "go"), (0, 1, "no-go"), (1, 0, "no-go")])
def test_a_weight_is_handed_over_only_if_both_sides_draw_it(old_draws, new_draws, outcome):
    def reseeded(draws):
        return lambda run: replace(run, replaced={Q: drawn(1500, "again", run.rounding)}) if draws else run

    new = Run(replaced={Q: drawn(1500, "own")}, rounding="new")
    assert judged(new, old_reseeded=reseeded(old_draws), new_reseeded=reseeded(new_draws))[0].outcome == outcome


@pytest.mark.parametrize("size", [16, 100, 4096])
def test_two_draws_of_one_distribution_are_alike_and_a_uniform_one_is_no_normal_one(size):
    generator = np.random.default_rng(size)
    normal, uniform = (lambda: generator.standard_normal(size)), (lambda: generator.uniform(-(3**0.5), 3**0.5, size))

    def told_apart(old, new):
        pairs = (start.Unequal(Q, size, marks(old()), marks(new()), ("float32",) * 2, True) for _ in range(300))
        return {start.differently_distributed([each]) is not None for each in pairs}

    assert told_apart(normal, normal) == told_apart(uniform, uniform) == {False}
    assert size < 4096 or told_apart(uniform, normal) == {True}


def test_dropout_that_draws_otherwise_is_left_out_but_must_still_be_applied():
    def without(calls, **more):
        return lambda run: Run(engine={"dropout_calls": calls}, **more)

    new, old, usual = Run(draws=2, gradient=off(0.5), loss=times(1.01)), Run(draws=1), {"0.1": 4}
    verdict, asked = judged(new, old, no_dropout=without(usual))
    assert (verdict.outcome, sorted(asked)) == ("go", ["new+no-dropout", "old+no-dropout"])
    for faulty, kind in ((without({}), "settings"), (without(usual, gradient=off(0.2)), "gradient")):
        assert first(judged(new, old, no_dropout=without(usual), new_no_dropout=faulty)[0])[1][0] == kind


def test_a_gradient_that_is_wrong_only_with_the_same_dropout_is_no_go():
    verdict, asked = judged(Run(draws=1, gradient=off(0.3)), Run(draws=1))
    assert verdict.outcome == "no-go" and not any("dropout" in each for each in asked)


FUSED = {"embed.weight": ["embed.weight"], "layers.0.kq.weight": ["layers.0.k.weight", Q], "layers.0.ln.weight": [NORM]}


def test_renamed_and_fused_tensors_are_compared():
    verdict, _ = judged(replace(ROUNDED, tensors=FUSED))
    assert verdict.outcome == "go" and not any("that only" in each.what for each in verdict.unchecked)
    wrong = replace(ROUNDED, tensors=FUSED, gradient=off(0.2, Q))
    assert first(judged(wrong)[0]) == ("no-go", ("gradient", "layers.0.kq.weight", 1))
    assert judged(replace(ROUNDED, tensors=FUSED, start=off(0.3, Q)))[0].outcome != "go"


def test_a_tensor_without_a_match_is_listed_and_held_by_its_norm():
    def transposed(hook):
        return lambda name, step, values: hook(name, step, values[::-1] if name == Q else values)

    new = replace(ROUNDED, tensors=FUSED, start=transposed(times(1)))
    verdict, _ = judged(new)
    assert verdict.outcome == "go" and sum("that only" in each.what for each in verdict.unchecked) == 2
    doubled = replace(new, optimizer_gradient=lambda name, step, values: values * (1 + (name == Q)))
    assert judged(doubled)[0].outcome == "no-go"


@pytest.mark.parametrize(
    ("allow", "new", "outcome"),
    [
        ("settings:weight_decay", Run(settings={"weight_decay": 0.0}, update=times(1.05)), "go"),
        ("settings:weight_decay", Run(settings={"weight_decay": 0.0}, update=times(1.5)), "no-go"),
        ("settings:weight_decay", Run(settings={"weight_decay": 0.0}, gradient=off(0.2, Q)), "no-go"),
        ("settings:weight_decay", Run(settings={"weight_decay": 0.0, "betas": [0.9, 0.95]}), "no-go"),
        ("settings:lr", Run(rate=times(1.05)), "go"),
        ("settings:lr", Run(rate=lambda *given: 1.05 * times(0, since=30)(*given)), "no-go"),
        ("forward:layers.*", FAULTS["a layer"][0], "go"),
        ("forward:embed", FAULTS["a layer"][0], "no-go"),
        (f"gradient:{NORM}", Run(gradient=off(0.3, NORM)), "go"),
        (f"gradient:{NORM}", Run(gradient=lambda *given: off(0.9, NORM)(*given[:2], off(0.3, Q)(*given))), "no-go"),
        ("data", Run(tokens=shuffled, gradient=off(1.0)), "go"),
        ("data", Run(tokens=shuffled, gradient=off(1.0), rate=times(2)), "no-go"),
    ],
)
def test_an_allowance_excuses_itself_and_its_effects(allow, new, outcome):
    assert judged(new, gates={"allow": allow})[0].outcome == outcome


@pytest.mark.parametrize(
    ("more", "outcome"),
    [
        ({}, "go"),
        ({"rate": times(10)}, "no-go"),
        ({"start": off(0.1, Q)}, "no-go"),
        ({"gradient": off(0.2, Q)}, "no-go"),
        ({"loss": times(1.05)}, "no-go"),
    ],
)
def test_a_fix_excuses_only_what_it_explains(more, outcome):
    old = Run(failing=["gradients"], optimizer_gradient=off(0.5), update=off(0.5), loss=times(1.1, since=2))
    assert judged(Run(**more), old)[0].outcome == outcome


SAVED = Run(header={"saved_after": 3})


def resumed(**changes):
    return lambda run: replace(run, steps=range(4, STEPS + 1), **changes)


@pytest.mark.parametrize(
    ("ways", "outcome", "is_already_there"),
    [
        ({}, "go", False),
        ({"new_resumed": lambda _: crashed()}, "no-go", False),
        ({"resumed": lambda _: crashed()}, "no-go", True),
        ({"new_resumed": resumed(tokens=shuffled)}, "no-go", False),
        ({"resumed": resumed(tokens=shuffled)}, "no-go", True),
        ({"new_resumed": resumed(rate=times(0.5))}, "no-go", False),
        ({"new_resumed": resumed(update=off(0.8))}, "no-go", False),
        ({"new_resumed": lambda run: replace(run, steps=range(1, 4))}, "no-go", False),
        ({"new_resumed": lambda _: crashed("error")}, "could-not-tell", False),
    ],
)
def test_resumed_from_olds_checkpoint_new_must_train_on_as_old_did(ways, outcome, is_already_there):
    verdict, _ = judged(Run(), SAVED, **ways)
    assert (verdict.of_part("training"), verdict.of_part("checkpoints")) == ("go", outcome)
    assert any(each.already_there for each in verdict.findings) == is_already_there


def test_without_a_restart_the_answer_says_that_only_the_engine_was_tried():
    assert any("only the engine's state" in each.reason for each in judged(Run())[0].unchecked)


HARMS = [
    {name: value for name, value in vars(run).items() if value != getattr(Run(), name)} for run, _ in FAULTS.values()
]
WITNESSES = ["old+nudged", "old+modules", "new+modules", "old+reseeded", "new+reseeded", "new+resumed", "old+resumed"]


@settings(max_examples=80)
@given(st.lists(st.sampled_from(HARMS), min_size=1, max_size=3), st.sets(st.sampled_from(WITNESSES)))
def test_no_further_fault_and_no_missing_run_makes_a_fault_go(harms, lacking):
    new = Run(**{name: value for harm in harms for name, value in harm.items()})
    assert judged(new, replace(SAVED, dtype=new.dtype), lacking=lacking)[0].outcome != "go"


def test_compare_judges_two_cells_by_their_stored_traces(work):
    work.matrix({"one": ["a"]}, stages=[1, 2, 3])
    for stage, run in ((1, Run()), (2, Run()), (3, Run(settings={"weight_decay": 0.0}))):
        made = run.result()
        store(work, f"cpu-zero{stage}(one)", trajectory=made.steps, conditions=made.conditions, trace=made.trace)
    assert "to the last bit" in work.run("compare", "cpu-zero1(one)", "cpu-zero2(one)").out
    cells = ["compare", "cpu-zero2(one)", "cpu-zero3(one)", "--json"]
    (finding,) = work.run(*cells, expect=1).json["findings"]
    assert finding["first_difference"] == {
        "kind": "settings",
        "name": "weight_decay",
        "step": 1,
        "figure": 0,
        "limit": 0.1,
    }
    work.run(*cells, "--allow=settings:weight_decay")
    assert "only with another cell" in work.run("compare", "one", "cpu-zero2(one)", expect=2).err
    assert "did you mean 'cpu-zero2(one)'" in work.run("compare", "cpu-zero2(on)", "cpu-zero2(one)", expect=2).err
    for trace in work.results.glob("runs/*/trace-mlp.npz"):
        trace.write_bytes(bytes(trace.stat().st_size))
    assert "is damaged" in work.run("compare", "cpu-zero1(one)", "cpu-zero2(one)", expect=3).out


def test_the_page_says_how_far_a_row_lies_from_the_cpu_row(work):
    stacks = "{stacks: {same: {install: a}, rounded: {install: a}, other: {install: a}}}"
    work.write("matrix.yaml", f"stages: [2]\naccelerators: {{xpu: {stacks}, cpu: {{stacks: {{one: {{install: a}}}}}}}}")
    runs = {"cpu-zero2(one)": Run(), "xpu-zero2(same)": Run(), "xpu-zero2(rounded)": ROUNDED}
    for session, run in {**runs, "xpu-zero2(other)": Run(start=off(0.1))}.items():
        made = run.result()
        store(work, session, trajectory=made.steps, conditions=made.conditions, trace=made.trace)
    work.run("report")
    page = (work.results / "index.html").read_text()
    assert re.findall(r"([\d.]+)% from cpu/one", page) == ["0", "1.3"]
    assert (
        "It trains like cpu-zero2(one)" in page and "was not judged" in page and "starts from different values" in page
    )
