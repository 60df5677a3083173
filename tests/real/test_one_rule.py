"""`parity`, `upgrade`, `compare` and `bisect` judge by one rule, and blame the training only for its own faults."""

import shlex
import shutil

import pytest

from tests.support.index import wheel
from tests.support.marks import full
from tests.support.parity import SPLIT, axes_of, splittable
from tests.support.scripts import STACKS, scripts, two_sides
from tests.support.workspace import ROOT, commit

pytestmark = pytest.mark.real
RESTART = ["--restart", "--resume {output}"]


# What a library's release does to the training, as code that runs before the model is built.
PLANTED = {
    "none": "pass",
    "mean of means": "options.mean = 'batch'",
    "mean of each rank": "options.mean = 'rank'",
    "rate that grows with the accumulation": "A = torch.optim.AdamW; "
    "torch.optim.AdamW = lambda weights, lr: A(weights, lr=lr * options.accumulation)",
    "update that is too large": "from torch.optim.optimizer import register_optimizer_step_post_hook as after; "
    "after(lambda optimizer, *_: optimizer.param_groups[0]['params'][0].data.mul_(1.01))",
    "update that is not a number": "from torch.optim.optimizer import register_optimizer_step_post_hook as after; "
    "after(lambda adam, *_: engine.global_steps == 3 and adam.param_groups[0]['params'][0].data.fill_(1e999))",
}


@pytest.mark.parametrize("fault", ["mean of means", *(full(name) for name in PLANTED if name != "mean of means")])
def test_the_four_commands_agree(real, fault):
    (real.folder / "wheels").mkdir()
    for version, code in (("1", "pass"), ("2", PLANTED[fault])):
        file, data = wheel("zeromatrix-test-fault", version, code=f"CODE = {code!r}", module="lib")
        (real.folder / "wheels" / file).write_bytes(data)
        real.write(f"{version}.txt", f"--find-links wheels\nzeromatrix-test-fault=={version}")
    stacks = {"good": [*STACKS["torch2.13"], "1.txt"], "bad": [*STACKS["torch2.13"], "2.txt"]}
    workload = splittable("--before", "import lib; exec(lib.CODE)")
    two_sides(real, {"it": workload}, stacks, ranks=2 if "rank" in fault else 1)
    code = 0 if fault == "none" else 1
    real.run("upgrade", "good", "bad", "--no-search", expect=code)
    real.run("compare", "good", "bad", expect=code)
    real.run("parity", "bad", "--resume", expect=code)
    words = ["bisect", "cpu-zero2(good)", "zeromatrix-test-fault", "1", "2", "--json"]
    assert real.run(*words, expect=0 if code else 3).json["first_bad"] == ("2" if code else None)


@pytest.fixture
def team(real):
    scripts(real, {"it": splittable()})
    return real


def plain(*words):
    return ["plain.py", *SPLIT.split(), *words]


def parity(team, options, command, expect=0, **more):
    return team.run("parity", "--json", *options, "--", *command, expect=expect, **more).json


def test_gradients_that_the_audit_could_not_judge_are_no_go_ahead(team):
    answer = parity(team, ["--ranks=1"], plain("--case=own-gradients"), expect=3)
    assert answer["cause"] == "not audited"


@pytest.mark.parametrize(("case", "code"), [("", 0), ("set", 1), full("unseeded", 1)])
def test_a_resumed_run_differs_from_the_first_as_a_real_one_does(team, case, code):
    answer = parity(team, ["--only=restart", "--ranks=1", *RESTART], plain(f"--case={case}", "--save={output}"), code)
    difference = axes_of(answer)["restart"]["first_difference"]
    assert (difference and difference["kind"]) == ("data" if code else None)


@pytest.mark.parametrize(("variables", "seeds"), [({}, 2), full({"PYTHONHASHSEED": "7"}, 1)])
def test_the_ranks_hash_otherwise_unless_the_user_fixes_the_seed(real, variables, seeds):
    scripts(real, {"it": splittable("--before", "print('HASH', hash('text'))")}, ranks=2, env=variables)
    real.run("run")
    log = (real.runs()[0] / "log.txt").read_text()
    assert "forked from" in log
    assert len({line.partition("HASH ")[2] for line in log.splitlines() if "HASH " in line}) == seeds


@pytest.mark.full
def test_the_end_of_an_epoch_explains_other_samples(team):
    answer = parity(team, ["--only=accumulation", "--ranks=1"], plain("--samples=10"))
    assert "as an epoch ends there" in axes_of(answer)["accumulation"]["detail"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--before=torch.cuda.CUDAGraph()"], "no device"),
        full(["--before=import mmap; mmap.mmap(-1, 1 << 60)"], "memory"),
        full(["--before=torch.UntypedStorage.from_file('/dev/zero', False, 1 << 60)"], "not started"),
        full(["--before=import lacking_package"], "missing module"),
        full(["--mirco=2"], "arguments"),
        full(["--before=open('data.json')"], "not started"),
    ],
)
def test_a_script_that_never_takes_a_step_is_not_blamed(team, words, cause):
    assert parity(team, ["--ranks=1"], plain(*words), expect=3)["cause"] == cause


@pytest.mark.full
def test_nor_is_a_mistyped_argument_on_the_way_to_the_launcher(team):
    assert parity(team, [], ["torchrun", "--max-restarts=often", "plain.py"], expect=3)["cause"] == "arguments"


@pytest.mark.full
def test_a_slow_download_is_not_blamed(real):
    scripts(real, {"it": splittable("--before", "import time; time.sleep(600)")}, timeout=20, ranks=1)
    assert real.run("parity", "--json", expect=3).json["cause"] == "time"


@pytest.mark.parametrize("case", ["autocast", full("cast"), full("fsdp")])
def test_a_fault_below_the_noise_of_bf16_is_found_in_fp32(team, case):
    def accumulation(more, expect):
        command = plain(f"--case=noisy,{case}{more}", "--dtype=bfloat16")
        return axes_of(parity(team, ["--only=accumulation", "--ranks=1"], command, expect))["accumulation"]

    wrong = accumulation(",mean-of-means", expect=1)
    assert wrong["cause"] == "differs" and "repeated in fp32" in wrong["detail"]
    accumulation("", expect=0)


def test_stored_runs_serve_another_allowance_and_an_upgrade(real):
    stacks = {"old": {"install": STACKS["torch2.13"]}, "new": {"install": STACKS["torch2.13"], "env": {"NEW": "1"}}}
    workload = splittable("--before", "options.mean = 'step' if 'NEW' in os.environ else 'batch'")
    two_sides(real, {"it": workload}, stacks, ranks=1)

    def runs_of(*words, expect):
        before = set(real.runs())
        real.run(*words, expect=expect)
        stored = [(run / "rows.csv").read_text().splitlines()[1].split(",") for run in set(real.runs()) - before]
        return {stack for _, stack, _, workload, *_ in stored if workload == "it"}

    first = runs_of("parity", "old", expect=1)
    assert runs_of("parity", "old", "--resume", "--allow=settings", expect=1) == set()
    assert runs_of("parity", "old", expect=1) == first
    again = runs_of("upgrade", "old", "new", "--resume", expect=0)
    assert "old+stage-0" in first and "old+stage-0" not in again


def upgrade(team, old, new, *options, expect=0):
    words = ["upgrade", "torch2.13", "--new-command", shlex.join(new), "--no-search", *options, "--", *old]
    return team.run(*words, expect=expect)


def test_a_new_command_names_the_arguments_that_differ(team):
    done = upgrade(team, ["plain.py", "--rate", "0.002"], ["plain.py", "--rate", "0.02"], "--ranks=1", expect=1)
    assert "Arguments: --rate 0.002 → --rate 0.02." in done.out and "settings differs" in done.out


OTHER_LABELS = "F = torch.nn.functional; C = F.cross_entropy; F.cross_entropy = lambda x, y, **k: C(x, y.flip(1), **k)"
TORCHRUN = ["torchrun", "--nproc-per-node"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([*TORCHRUN, "1", "plain.py", "--micro=4"], [*TORCHRUN, "2", "plain.py"]),
        (["plain.py", "--micro=4", "--accumulation=1"], ["plain.py"]),
        (["plain.py"], ["plain.py", "--case=fsdp"]),
        (["plain.py"], ["plain.py", "--case=autocast", "--dtype=bfloat16"]),
        (["splittable.py", "--dtype=bfloat16"], ["splittable.py", "--stage=3"]),
    ],
    ids=["ranks", "split", "engine", "to bf16", "stage and to fp32"],
)
def test_two_commands_may_differ_in_their_layout_and_in_nothing_else(team, old, new):
    limits = {limit["check"] for limit in upgrade(team, old, new, "--json").json["not_checked"]}
    assert {"memory", "a restart of the script"} <= limits
    assert (
        upgrade(team, old, [*new, f"--before={OTHER_LABELS}"], "--json", expect=1).json["parts"]["training"] == "no-go"
    )


@pytest.mark.full
def test_a_change_of_the_script_alone_is_judged_against_its_git_ref(real):
    real.matrix({"prod": STACKS["torch2.13"]}, stages=["ddp"], ranks=1, workloads={"it": {"script": "plain.py"}})
    script = shutil.copy(ROOT / "tests/scripts/plain.py", real.folder)
    commit(real.folder)
    real.write("plain.py", (real.folder / script).read_text().replace("roll(1, 1)", "roll(2, 1)"))
    assert "Files: plain.py." in real.run("upgrade", "HEAD:cpu/prod", "prod", expect=1).out
