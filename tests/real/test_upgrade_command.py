"""`upgrade` on real torch and DeepSpeed, with faults planted in the releases of small packages."""

import json
import shutil

import pytest

from tests.support.index import wheel
from tests.support.scripts import CONFIG, STACKS, loop, scripts
from tests.support.workspace import ROOT, commit, finish, wait_for

pytestmark = pytest.mark.real
full = pytest.mark.full
SCRIPT = ["--", "loop.py", "ds.json", "--plant", "import lib; lib.plant(engine)"]
HARMLESS = "def plant(engine): pass"
DOUBLE_RATE = "def plant(engine):\n    engine.optimizer.param_groups[0]['lr'] *= 2"


@pytest.fixture
def team(real):
    shutil.copy(ROOT / "tests/scripts/loop.py", real.folder)
    real.write("ds.json", json.dumps({**CONFIG, "zero_optimization": {**CONFIG["zero_optimization"], "stage": 2}}))
    (real.folder / "wheels").mkdir()
    return real


def release(team, name, *versions, code="", requires=()):
    for version in versions:
        file, data = wheel(f"zeromatrix-test-{name}", version, requires, f"exec({code!r})", module=name)
        (team.folder / "wheels" / file).write_bytes(data)


def pin(team, file, **versions):
    own = [f"zeromatrix-test-{name}=={version}" for name, version in versions.items()]
    team.write(file, "\n".join(["--find-links wheels", *STACKS["torch2.13"], *own]))


def two_releases(team, old, new, *options, script=SCRIPT, expect=1):
    for version, code in (("1", old), ("2", new)):
        release(team, "lib", version, code=code)
        pin(team, f"{version}.txt", lib=version)
    return team.run(
        "upgrade", "1.txt", "2.txt", "--steps=4", "--ranks=1", "--json", *options, *script, expect=expect
    ).json


def texts(answer, level):
    return [finding["text"] for finding in answer["findings"] if finding["level"] == level]


def test_it_names_the_release_that_changes_the_training_and_proves_the_newest_pins(team):
    release(team, "lib", "1", code=HARMLESS)
    release(team, "lib", "2", code=DOUBLE_RATE)
    release(team, "other", "1", "2")
    pin(team, "requirements.txt", lib="1", other="1")
    commit(team.folder)
    pin(team, "requirements.txt", lib="2", other="2")
    words = ["upgrade", "main:requirements.txt", "requirements.txt", "--steps=3", "--ranks=1", "--json", *SCRIPT]
    done = team.run(*words, expect=1)
    answer = done.json
    assert done.err.index("Verdict: no-go") < done.err.index("upgrade.html") < done.err.index("Trying ")
    assert answer["parts"] == {"training": "no-go", "checkpoints": "go", "compile": "not checked", "cost": "go"}
    assert [finding.get("factor") for finding in answer["findings"]] == [2]
    assert answer["culprits"] == [{"package": "zeromatrix-test-lib", "last_good": "1", "first_bad": "2"}]
    assert answer["newest_go"] == {"zeromatrix-test-lib": "1", "zeromatrix-test-other": "2"}
    assert "one rank only" in json.dumps(answer["not_checked"]) and "sympy" in json.dumps(answer["not_checked"])
    pins = (team.results / "upgrade-requirements.txt").read_text().splitlines()
    assert {"--find-links wheels", "zeromatrix-test-lib==1", "zeromatrix-test-other==2"} < set(pins)
    runs = team.runs()
    resumed = team.run(words[0], "--resume", *words[1:], expect=1).json
    assert {**resumed, "not_checked": []} == {**answer, "not_checked": []} and team.runs() == runs


@full
def test_it_finds_two_packages_that_fail_together_and_steps_around_what_cannot_be_installed(team):
    release(team, "lib", "1", code=HARMLESS)
    release(team, "lib", "2", requires=["zeromatrix-test-deep>5"])
    fails = "import deep\ndef plant(engine):\n    assert deep.__version__ == '1', 'they clash'"
    release(team, "lib", "3", code=fails, requires=["zeromatrix-test-deep"])
    release(team, "deep", "1", "2")
    pin(team, "old.txt", lib="1", deep="1")
    pin(team, "new.txt", lib="3")
    done = team.run("upgrade", "old.txt", "new.txt", "--steps=2", "--ranks=1", "--json", *SCRIPT, expect=1)
    assert [tuple(each.values()) for each in done.json["culprits"]] == [
        ("zeromatrix-test-deep", "1", "2"),
        ("zeromatrix-test-lib", "1", "3"),
    ]
    assert done.json["newest_go"] == {"zeromatrix-test-deep": "1", "zeromatrix-test-lib": "3"}
    assert "The fault may already be in 2" in done.err and "trials left" in done.err


@full
def test_a_package_that_only_brings_the_culprit_is_not_blamed(team):
    release(team, "lib", "1", code=HARMLESS)
    release(team, "lib", "2", code="raise ImportError('broken')")
    for version in ("1", "2"):
        release(team, "above", version, requires=[f"zeromatrix-test-lib>={version}"])
        pin(team, f"{version}.txt", above=version, lib=version)
    answer = team.run("upgrade", "1.txt", "2.txt", "--steps=2", "--ranks=1", "--json", *SCRIPT, expect=1).json
    assert [each["package"] for each in answer["culprits"]] == ["zeromatrix-test-lib"]
    assert set(answer["newest_go"].values()) == {"1"}


@full
@pytest.mark.parametrize(("stage", "ranks", "init"), [(2, 1, False), (3, 2, True)])
def test_new_starts_from_olds_weights_and_generators(team, stage, ranks, init):
    """The script seeds only once, and names no config."""
    team.write(
        "train.py",
        f"""
        import deepspeed, lib, torch
        config = {{"train_micro_batch_size_per_gpu": 4, "zero_optimization": {{"stage": {stage}}}}}
        torch.manual_seed(0)
        torch.rand(int(lib.__version__))
        with deepspeed.zero.Init(config_dict_or_path=config, enabled={init}):
            model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Dropout(0.5), torch.nn.Linear(9, 1))
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
        while True:
            engine.backward(engine(torch.randn(4, 9) + engine.global_rank).square().mean())
            engine.step()
        """,
    )
    answer = two_releases(team, "", "", f"--ranks={ranks}", script=["--", "train.py"], expect=0)
    (change,) = answer["findings"]
    assert "both draw 4 tensors" in change["text"] and change["stage"] == stage
    assert ("one rank only" in json.dumps(answer["not_checked"])) == (ranks == 1)


@full
@pytest.mark.parametrize(
    ("option", "code"),
    [
        ("--each-step", "torch.seed()"),
        ("--plant", "engine.optimizer.param_groups[0]['lr'] *= 1 + int.from_bytes(os.urandom(4), 'big') / 2**32"),
    ],
)
def test_a_script_that_does_not_repeat_itself_cannot_tell(team, option, code):
    script = ["--", "loop.py", "ds.json", option, code]
    assert (
        "a second run of OLD differs" in texts(two_releases(team, "", "", script=script, expect=3), "could-not-tell")[0]
    )


@full
def test_a_checkpoint_that_new_cannot_resume_is_no_go(team):
    renamed = "def plant(engine):\n    engine.module.register_buffer('added', engine.module.seen.clone())"
    answer = two_releases(team, HARMLESS, renamed, "--no-search")
    assert answer["parts"]["checkpoints"] == "no-go" and answer["parts"]["training"] == "go"
    assert "can't resume OLD's checkpoint" in texts(answer, "no-go")[0] and answer["culprits"] == []


@full
def test_a_fifth_more_tensor_memory_is_no_go(team):
    keeps = "import torch\nkept = []\ndef plant(engine):\n    kept.append(torch.ones({} << 18))"
    answer = two_releases(team, keeps.format(48), keeps.format(58), "--no-search")
    assert answer["parts"]["cost"] == "no-go" and "1.2 times as much" in texts(answer, "no-go")[0]


@full
def test_time_decides_after_runs_that_take_turns(team):
    workloads = {"loop": loop("--plant", "import lib; lib.plant(engine)")}
    scripts(team, workloads, gates={"time": 1.5}, checks=dict.fromkeys(["settings", "export", "resume"], False))
    slow = "import time\ndef plant(engine):\n    engine.module.register_forward_hook(lambda *_: time.sleep(0.2))"
    answer = two_releases(team, HARMLESS, slow, "--no-search", script=[])
    assert answer["parts"]["cost"] == "no-go" and "times as long" in texts(answer, "no-go")[0]


@full
def test_a_stack_against_itself_is_go_every_time_beside_another_cell(real):
    scripts(real, {"loop": loop()})
    # As another job of a cluster would, it doesn't wait for a free core.
    words = ["--results", "busy", "upgrade", "torch2.13", "torch2.13", "--steps=1000000", "--ranks=1"]
    busy = real.start(*words, env={"SLURM_JOB_ID": "1"})
    try:
        wait_for(lambda: len(real.processes()) > 1)
        for number in range(20):
            assert (
                real.run("--results", number, "upgrade", "torch2.13", "torch2.13", "--ranks=1", "--json").json[
                    "findings"
                ]
                == []
            )
    finally:
        busy.terminate()
    finish(busy, 130)
