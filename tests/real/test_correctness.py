"""What a model is trained to predict, what it can see, which weights learn, and how the samples are drawn."""

import pytest

from tests.support.marks import full
from tests.support.parity import axes_of
from tests.support.scripts import NO_SLOW_CHECKS, STACKS, by_workload, checks, scripts, two_sides

pytestmark = pytest.mark.real
NEW_CHECKS = ("targets", "attention", "trained", "sampling", "mode")
# Each case, with the checks that don't pass it.
ON_ONE_RANK = {
    "": {},
    "no-shift": {"targets": "failed"},
    "shift-twice": {"targets": "failed"},
    "trains-padding": {"targets": "failed"},
    "never-ends": {"targets": "failed"},
    "trains-padding,no-mask": {"targets": "warning"},
    "no-target": {"targets": "warning"},
    "sees-next": {"attention": "failed"},
    "left,sees-padding": {"attention": "failed"},
    "packed,sees-earlier-sample": {"attention": "failed"},
    "two-calls,left,sees-padding": {"attention": "failed"},
    "sees-other-row": {"attention": "failed"},
    "masked-tokens,sees-padding": {"attention": "failed"},
    "head-left-out": {"trained": "failed"},
    "head-left-out,loaded": {"trained": "warning"},
    "detach": {"trained": "failed"},
    "reentrant,frozen-words": {"trained": "failed"},
    "nan": {"trained": "failed"},
    "bf16-weights": {"trained": "warning"},
    "eval": {"mode": "warning"},
    "no-set-epoch --samples 12 --epochs 3": {"sampling": "warning"},
    "compiled,shift-twice,sees-other-row": {"targets": "failed", "attention": "failed"},
    "compiled,loss-inside,no-shift": {"targets": "failed"},
    **{correct: {} for correct in ("left", "packed", "masked-tokens", "autoencoder", "cut-logits", "rewards")},
    **{correct: {} for correct in ("unused-parts", "no-grad,frozen-words", "reentrant", "autocast", "compiled")},
}
ON_TWO_RANKS = {
    "": {},
    "no-sampler": {"sampling": "failed"},
    "own-seeds": {"sampling": "failed"},
    "replacement": {},
    "left --samples 97": {},
}


def objections(work, workload):
    rows = checks(work, workload=workload).items()
    return {name: row["status"] for name, row in rows if row["status"] not in ("passed", "skipped")}


def run_cases(work, cases, more="", **top):
    workloads = {f"case{at}": {"script": f"language.py --case={case} {more}"} for at, case in enumerate(cases)}
    scripts(work, workloads, **{"stages": ["ddp"], "checks": NO_SLOW_CHECKS, "steps": 8, **top})
    work.run("run", expect=int(any("failed" in expected.values() for expected in cases.values())))
    assert {case: objections(work, workload) for case, workload in zip(cases, workloads, strict=True)} == cases


def test_each_fault_fails_its_own_check_and_correct_habits_fail_none(real):
    run_cases(real, ON_ONE_RANK, ranks=1)
    assert {checks(real, workload="case0")[name]["status"] for name in NEW_CHECKS} == {"passed"}
    assert "module blocks.1. " in checks(real, workload="case7")["attention"]["detail"]


def test_the_ranks_must_share_the_samples_out(real):
    run_cases(real, ON_TWO_RANKS, ranks=2)


@pytest.mark.full
def test_a_missing_set_epoch_is_seen_before_the_second_epoch_unless_there_is_only_one(real):
    loop = """
        import torch
        model, data = torch.nn.Linear(4, 1), torch.randn(400, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data, 1, 0))
        {}:
            for batch in loader:
                model(batch).square().mean().backward(), optimizer.step(), optimizer.zero_grad()
        """
    real.write("once.py", loop.format("if True"))
    real.write("often.py", loop.format("for epoch in range(3)"))
    scripts(real, {name: {"script": f"{name}.py"} for name in ("once", "often")}, stages=["ddp"], ranks=1)
    real.run("run")
    assert (objections(real, "once"), objections(real, "often")) == ({}, {"sampling": "warning"})


@pytest.mark.parametrize("stage", [3, *(pytest.param(stage, marks=pytest.mark.full) for stage in (0, 2, "fsdp2"))])
def test_they_work_under_every_engine_and_leave_the_later_checks_alone(real, stage):
    cases = {
        "checkpoint": {},
        "shift-twice,sees-other-row,detach": {"targets": "failed", "trained": "failed"},
        "reentrant,sees-next": {"attention": "failed"},
    }
    run_cases(real, cases, f"--engine {stage}", ranks=2, stages=[stage], checks={"settings": False}, steps=3)
    assert {checks(real, workload="case0")[name]["status"] for name in (*NEW_CHECKS, "resume")} == {"passed"}


@pytest.fixture
def team(real):
    scripts(real, {"it": {"script": "language.py"}}, stages=["ddp"], checks={"settings": False})
    return real


def parity(team, *words, options=(), expect=0):
    return team.run("parity", "--json", "--ranks=1", *options, "--", "language.py", *words, expect=expect).json


@pytest.mark.parametrize(
    ("axis", "case", "module"),
    [
        ("checkpointing", "checkpoint-forgets-draws", ""),
        ("kernels", "kernel", "blocks.1"),
        ("precision", "autocast,coarse-angles", None),
    ],
)
def test_a_fault_that_only_a_technique_has_fails_its_axis(team, axis, case, module):
    first = axes_of(parity(team, f"--case={case}", options=[f"--only={axis}"], expect=1))[axis]["first_difference"]
    assert (first["kind"], first["name"]) == ("forward", module) if module else first["step"] == 1


@pytest.mark.parametrize(
    "case", ["checkpoint,autocast,saves-whole,saves-copy", full("reentrant,bf16-weights,saves-half")]
)
def test_a_correct_training_passes_the_four_axes(team, case):
    axes = axes_of(parity(team, f"--case={case}"))
    assert {axes[name]["status"] for name in ("checkpointing", "kernels", "precision", "reload")} == {"passed"}


@pytest.mark.parametrize(
    ("words", "reload", "ending"),
    [
        ("--case=saves-first", "failed", "passed"),
        ("--case=saves,crashes", "passed", "failed"),
        full("--case=saves-average", "passed", "passed"),
        full("--case=saves-part", "warning", "passed"),
        full("--case=saves --epochs=20", "skipped", "skipped"),
    ],
)
def test_the_script_finishes_and_what_it_saves_is_held_against_its_weights(team, words, reload, ending):
    code = {"failed": 1}.get(reload) or {"failed": 1, "skipped": 3}.get(ending, 0)
    answer = parity(team, *words.split(), options=["--only=reload"], expect=code)
    assert axes_of(answer)["reload"]["status"] == ("error" if reload == "skipped" else reload)
    assert [check["status"] for check in answer["checks"] if check["check"] == "ending"] == [ending]
    assert not (team.folder / "model.pt").exists()


def test_no_ending_overwrites_a_model_in_a_place_that_runs_may_change(team):
    team.write("model.pt", "a week of training")
    answer = parity(team, "--case=saves", options=["--writes=.", "--only=reload"], expect=3)
    assert axes_of(answer)["reload"]["cause"] == "no saved model"
    assert (team.folder / "model.pt").read_text() == "a week of training"


@pytest.mark.full
def test_an_ending_that_runs_over_is_not_checked_and_what_it_saved_still_is(real):
    scripts(real, {"it": {"script": "language.py --case=saves,dawdles"}}, stages=["ddp"], ranks=1, timeout=60)
    answer = real.run("parity", "--json").json
    assert axes_of(answer)["reload"]["status"] == "passed"
    assert "ending" in [limit["check"] for limit in answer["not_checked"]]


@pytest.mark.parametrize(
    ("words", "status", "first"),
    [
        full("", "passed", None),
        ("--case=resume-loses-block", "failed", "start"),
        ("--case=resume-loses-average,resume-loses-draws", "failed", "state"),
        ("--case=resume-loses-draws", "warning", None),
        full("--case=resume-reshuffles", "failed", "data"),
        full("--case=resume-reshuffles --samples=6 --epochs=9", "warning", None),
    ],
)
def test_a_resume_must_load_everything_and_need_not_be_exact(team, words, status, first):
    options = ["--only=restart", "--restart=--resume {output}"]
    answer = parity(team, "--save={output}", *words.split(), options=options, expect=int(status == "failed"))
    restart = axes_of(answer)["restart"]
    assert (restart["status"], (restart["first_difference"] or {}).get("kind")) == (status, first)


def test_a_sample_is_shown_only_on_request_and_never_stored(team):
    words = ["parity", "--ranks=1", "--only=kernels", "--show-sample", "--", "language.py", "--case=left,sees-padding"]
    done = team.run(*words, expect=1)
    assert "trained to predict" in done.out and "(padding)" in done.out
    assert "XX" in done.out and "XX" in (team.folder / "results/parity.md").read_text()
    assert not any(b"(padding)" in file.read_bytes() for file in (team.folder / "results").rglob("*.*"))


@pytest.mark.parametrize(
    "changes",
    [
        {"nothing": ("go",), "decay": ("no-go", "state", "average"), "evaluation": ("no-go", "evaluation", "0")},
        full(
            {
                "momentum": ("no-go", "state", "1.running_mean"),
                "part": ("no-go", "saved", "model.pt"),
                "no-file": ("no-go", "saved", "model.pt"),
                "crash": ("no-go",),
                "later-steps": ("no-go", "loss", ""),
                "same-order": ("no-go", "data", "0"),
                "drops-last": ("no-go", "length", ""),
            }
        ),
    ],
    ids=["in ci", "the rest"],
)
def test_an_upgrade_compares_what_surrounds_the_training_and_what_follows_it(real, changes):
    stacks = {"old": {"install": STACKS["torch2.13"]}, "new": {"install": STACKS["torch2.13"], "env": {"NEW": "1"}}}
    workloads = {change: {"script": f"surrounded.py {change}"} for change in changes}
    two_sides(real, workloads, stacks, stages=["ddp"], ranks=1, checks=NO_SLOW_CHECKS)
    assert by_workload(real.run("upgrade", "old", "new", "--no-search", "--json", expect=1).json) == changes


@pytest.mark.full
def test_other_padding_is_not_blamed_on_the_embedding_or_called_a_factor(team):
    team.write(
        "ragged.py",
        "import sys, torch\n"
        "micro, parts = map(int, sys.argv[1:]); torch.manual_seed(0)\n"
        "rows = [torch.randint(1, 30, (3 + 7 * at % 13,)) for at in range(64)]\n"
        "model = torch.nn.Sequential(torch.nn.Embedding(30, 16), torch.nn.Linear(16, 30))\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "for at in range(64 // micro):\n"
        "    batch = torch.nn.utils.rnn.pad_sequence(rows[at * micro :][:micro], True)\n"
        "    mean = torch.nn.functional.cross_entropy(model(batch)[:, :-1].mT, batch[:, 1:], ignore_index=0)\n"
        "    (mean / parts).backward()\n"
        "    if (at + 1) % parts == 0: optimizer.step(); optimizer.zero_grad()\n",
    )
    words = [
        "parity",
        "--json",
        "--ranks=1",
        "--only=accumulation",
        "--",
        "ragged.py",
        "{micro_batch}",
        "{accumulation}",
    ]
    accumulation = axes_of(team.run(*words, expect=1).json)["accumulation"]
    assert accumulation["first_difference"]["kind"] in ("loss", "gradient")
    assert "steady factor" not in accumulation["detail"]
