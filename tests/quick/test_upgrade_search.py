"""The search for culprits, the sides of `upgrade`, and whole commands on stacks that fail as torch is imported."""

import json
import shlex
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.quick.test_ci import actionlint
from tests.support.workspace import commit, git
from zeromatrix.actions.halving import smallest_set
from zeromatrix.actions.sides.naming import sides
from zeromatrix.actions.sides.own_script import likely_stage
from zeromatrix.actions.sides.request import Request, present_project
from zeromatrix.actions.upgrade.mixing import Mixer, Resolved, build
from zeromatrix.actions.upgrade.trials import needless_checks
from zeromatrix.ci.github import GitHub
from zeromatrix.ci.gitlab import GitLab
from zeromatrix.experiments.spec import Side
from zeromatrix.verdict import cost, handover
from zeromatrix.verdict.facts import Finding

NAMES = [f"p{number}" for number in range(40)]
some_names = st.sets(st.sampled_from(NAMES), min_size=1, max_size=3)


@given(some_names, st.integers(0, 4))
def test_it_finds_the_packages_that_it_takes_together(culprits, likely):
    asked = set()

    def judge(moved, left):
        asked.add(moved)
        return "bad" if culprits <= moved else "good"

    assert set(smallest_set(NAMES, judge, likely)) == culprits
    assert len(asked) <= (7 + likely) * len(culprits)


@given(st.sampled_from(NAMES), some_names)
def test_it_steps_around_packages_that_only_install_together(culprit, bound):
    def judge(moved, left):
        return "not judged" if bound & moved and bound - moved else "bad" if culprit in moved else "good"

    found = set(smallest_set(NAMES, judge))
    assert culprit in found and found <= {culprit, *bound}


def resolve(work, tmp_path, monkeypatch, old, new, *script, **options):
    monkeypatch.chdir(work.folder)
    request = Request(work.folder / "matrix.yaml", script=script, **options)
    return sides(request, (old, new), present_project(request), tmp_path)


def pins(side):
    return [package.requirement.text for step in side.stack.install_steps for package in step]


@pytest.fixture
def repository(work):
    work.write("requirements.txt", "torch==1.0\n")
    work.write("train.py", "print('before')\n")
    work.write("ds.json", '{"zero_optimization": {"stage": 3}}')
    work.write(".gitignore", "data/\n")
    commit(work.folder)
    work.write("data/rows.json", "[1]")
    work.write("requirements.txt", "torch==2.0\n")
    work.write("train.py", "print('after')\n")
    return work


@pytest.mark.parametrize("option", [["--deepspeed", "ds.json"], ["--deepspeed_config=ds.json"], ["ds.json"]])
def test_a_ref_has_its_own_files_and_the_data_that_git_ignores(repository, tmp_path, monkeypatch, option):
    before = git(repository.folder, "status", "--porcelain")
    words = ["train.py", "data/rows.json", *option]
    old, new = resolve(repository, tmp_path, monkeypatch, "main:requirements.txt", "requirements.txt", *words)
    assert (pins(old), pins(new)) == (["torch==1.0"], ["torch==2.0"])
    assert [(side.project.root / "train.py").read_text()[7:-3] for side in (old, new)] == ["before", "after"]
    assert (old.project.root / "data/rows.json").read_text() == "[1]"
    assert new.task(3, "train").words == [word.replace("ds.json", "{ds_config}") for word in words]
    assert likely_stage(new.project.matrix) == 3
    assert git(repository.folder, "status", "--porcelain") == before


def test_a_file_takes_the_place_of_its_stacks_file(repository, tmp_path, monkeypatch):
    repository.write("next.txt", "torch==3.0\n")
    repository.matrix({"prod": {"install": ["-r requirements.txt", "tool"], "env": {"A": "1"}}})
    old, new = resolve(repository, tmp_path, monkeypatch, "main:requirements.txt", "next.txt", steps=3)
    assert (pins(old), pins(new)) == (["torch==1.0", "tool"], ["torch==3.0", "tool"])
    assert [(side.task(2, "mlp").env, side.task(2, "mlp").measured_steps) for side in (old, new)] == [
        ({"A": "1"}, 3)
    ] * 2
    old, new = resolve(repository, tmp_path, monkeypatch, "requirements.txt", "prod")
    assert (old.stack.name, old.stack.trial, new.stack.name) == ("prod", "", "prod+new")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("requirements.txt requirements.txt", "name the training after --"),
        ("requirement.txt requirements.txt -- train.py", "did you mean 'requirements.txt'"),
        ("mian:requirements.txt requirements.txt -- train.py", "'mian' is no branch"),
        ("main:other.txt requirements.txt -- train.py", "at main: no file 'other.txt'"),
        ("requirements.txt requirements.txt -- trian.py", "no file 'trian.py'"),
        ("requirements.txt requirements.txt -- train.py --deepspeed sd.json", "no file 'sd.json'"),
        ("requirements.txt requirements.txt -- bash gone.sh", "no file 'gone.sh'"),
        ("requirements.txt requirements.txt --python three -- train.py", "--python: 'three'"),
        ("requirements.txt requirements.txt --workload other -- train.py", "no workload 'other'"),
    ],
)
def test_bad_usage_names_the_cause_and_runs_nothing(repository, words, message):
    assert message in repository.run("upgrade", *words.split(), expect=2).err
    assert not repository.runs()


def test_a_mixed_stack_moves_only_what_it_must(work, index, tmp_path, monkeypatch):
    for version in ("1.0", "1.5", "2.0", "3.0"):
        index.add("torch", version, [f"kernels=={version}", f"runtime{version[0]}"])
        index.add("top", version, ["torch", "loose", f"hub>={version}"])
        for name in ("kernels", "loose", "hub", "plugin", f"runtime{version[0]}"):
            index.add(name, version)
    work.write("train.py", "")
    work.write("old.txt", "top==1.0\ntorch==1.0\nkernels==1.0\nruntime1==1.0\nloose==1.0\nhub==1.0\n")
    work.write("new.txt", "top==2.0\ntorch==2.0\nhub==2.0\nplugin==2.0\n")
    both = resolve(work, tmp_path, monkeypatch, "old.txt", "new.txt", "train.py")
    subjects = [Side(side.project, side.task(2, "train")) for side in both]
    mixer = Mixer(*(Resolved(each, build(each, print).versions) for each in subjects))
    assert mixer.candidates == ["torch", "hub", "kernels", "loose", "plugin", "top"]
    assert mixer.new.unpinned() == ["kernels", "loose", "runtime2"]

    def moved(rest, **pins):
        versions = build(mixer.mixed(subjects[1], rest, pins), print).versions
        return {
            name: versions.get(name)
            for name in {*versions, *rest.versions}
            if versions.get(name) != rest.versions.get(name)
        }

    assert moved(mixer.old, torch="2.0") == {"torch": "2.0", "kernels": "2.0", "runtime1": None, "runtime2": "2.0"}
    assert moved(mixer.old, top="1.5") == {"top": "1.5", "hub": "2.0"}
    assert moved(mixer.old, loose="1.5", plugin="2.0") == {"loose": "1.5", "plugin": "2.0"}
    assert moved(mixer.new, top="1.0", plugin="") == {"top": "1.0", "plugin": None}


def test_a_fault_on_both_sides_starts_no_search_and_is_not_run_twice(repository, index):
    for version in ("1.0", "2.0"):
        index.add("torch", version, code="raise ImportError('broken')")
    words = ["upgrade", "main:requirements.txt", "requirements.txt", "--json", "--resume", "--", "train.py", "ds.json"]
    for _ in range(2):
        answer = repository.run(*words, expect=1).json
        assert "already there" in answer["findings"][0]["text"] and (answer["culprits"], answer["newest_go"]) == (
            [],
            None,
        )
        assert answer["packages"] == [{"name": "torch", "old": "1.0", "new": "2.0"}]
        assert len(repository.runs()) == 2
    assert git(repository.folder, "ls-files", "--others", "--exclude-standard") == "results/.gitignore"


def test_an_index_that_is_down_cannot_tell(repository, index):
    index.outage = "404"
    done = repository.run("upgrade", "main:requirements.txt", "requirements.txt", "--", "train.py", expect=3)
    assert done.out.startswith("Verdict: could-not-tell")


def test_the_workflow_judges_a_pull_request_that_changes_the_requirements(repository, index, tmp_path):
    for version in ("2.0", "3.0"):
        index.add("torch", version, code=f"raise ImportError('as of {version}')")
    repository.matrix({"prod": ["-r requirements.txt"], "other": ["torch==2.0"]}, ci={"install": "zeromatrix.whl"})
    repository.run("ci", "--write")
    actionlint(repository.folder / GitHub.path, [], tmp_path)
    jobs = yaml.safe_load((repository.folder / GitHub.path).read_text())["jobs"]
    assert [name for name in jobs if "upgrade" in name] == ["upgrade-cpu-prod"]
    commit(repository.folder)

    def planned(file, text):
        repository.write(file, text)
        commit(repository.folder)
        output = repository.write("data/output", "")
        repository.run("ci", "--github-output", "--changed-since", "HEAD^", env={"GITHUB_OUTPUT": str(output)})
        return json.loads(dict(line.split("=", 1) for line in output.read_text().splitlines())["upgrades"])

    assert planned("train.py", "pass\n") == []  # no workload reads it
    assert planned("requirements.txt", "torch==3.0\n") == ["cpu-prod"]
    command = next(step["run"] for step in jobs["upgrade-cpu-prod"]["steps"] if step.get("name") == "Judge the upgrade")
    summary = repository.folder / "data/summary"
    repository.run(*shlex.split(command)[1:], expect=1, env={"GITHUB_STEP_SUMMARY": str(summary)})
    assert "| torch | 2.0 | 3.0 |" in summary.read_text()


def test_a_pull_request_that_changes_only_the_training_is_judged_on_both_providers(repository, tmp_path):
    workloads = {"it": {"script": "train.py recipe.yaml", "ds_config": "ds.json"}}
    stacks = {"listed": ["-r requirements.txt"], "inline": ["torch==2.0"]}
    for name, text in (("train.py", "import losses"), ("losses.py", ""), ("recipe.yaml", "rate: 1"), ("notes.py", "")):
        repository.write(name, text)
    repository.matrix(stacks, workloads=workloads, ci={"install": "zeromatrix.whl"})
    repository.run("ci", "--write")
    repository.run("ci", "--write", "--gitlab")
    actionlint(repository.folder / GitHub.path, [], tmp_path)
    commit(repository.folder)

    def planned(file):
        with (repository.folder / file).open("a") as text:
            text.write("\n")
        commit(repository.folder)
        repository.run("ci", "--plan-file", "data/plan", "--changed-since", "HEAD^")
        return json.loads((repository.folder / "data/plan").read_text().splitlines()[1].partition("=")[2])

    for file in ("train.py", "losses.py", "recipe.yaml", "ds.json", "matrix.yaml"):
        assert planned(file) == ["cpu-listed", "cpu-inline"], file
    assert planned("notes.py") == []

    workflow = yaml.safe_load((repository.folder / GitHub.path).read_text())
    (step,) = [step for step in workflow["jobs"]["upgrade-cpu-inline"]["steps"] if "continue-on-error" in step]
    assert shlex.split(step["run"])[1:] == ["upgrade", "HEAD^:cpu/inline", "cpu/inline"]
    assert "zeromatrix-accept" in step["continue-on-error"] and "labeled" in workflow["on"]["pull_request"]["types"]

    job = yaml.safe_load((repository.folder / GitLab.path).read_text())["zeromatrix:upgrade:cpu-inline"]
    (line,) = [line for line in job["script"] if " upgrade " in line]
    for labels, code in (("", 1), ("not-zeromatrix-accept", 1), ("bug,zeromatrix-accept", 0)):
        no_go = f"set -e; false ||{line.partition('||')[2]}"
        assert subprocess.run(["/bin/sh", "-c", no_go], env={"CI_MERGE_REQUEST_LABELS": labels}).returncode == code


def test_a_stack_at_a_ref_has_that_refs_packages_and_lacks_a_new_workload(repository, tmp_path, monkeypatch):
    repository.matrix({"prod": ["torch==1.0"]}, workloads={"it": {"script": "train.py"}})
    commit(repository.folder)
    repository.write(".gitignore", "")
    repository.write("more.py", "")
    repository.matrix({"prod": ["torch==2.0"]}, workloads={"it": {"script": "train.py"}, "more": {"script": "more.py"}})
    commit(repository.folder)
    old, new = resolve(repository, tmp_path, monkeypatch, "HEAD^:prod", "prod")
    assert (pins(old), pins(new)) == (["torch==1.0"], ["torch==2.0"])
    assert old.task(2, "it") and old.task(2, "more") is None


@pytest.mark.parametrize(
    ("command", "message"),
    [("trian.py", "--new-command: no file 'trian.py'"), ("train.py 'open", "no closing quotation"), (" ", "is empty")],
)
def test_a_wrong_new_command_names_the_cause(repository, command, message):
    done = repository.run("upgrade", "requirements.txt", "--new-command", command, "--", "train.py", expect=2)
    assert message in done.err and not repository.runs()


@pytest.mark.parametrize(
    ("symptom", "part", "check", "spared"),
    [
        (("failed", "numerics", "gradients"), "training", "gradients", "export numerics resume settings"),
        (("failed", "numerics", "settings"), "training", "settings", "export numerics resume"),
        (("failed", "train", "KeyError"), "checkpoints", "resume", "export numerics settings"),
        (("failed", "train", "KeyError"), "training", "", "export numerics resume settings"),
        (("differs", "computed"), "training", "", "export resume"),
        ((handover.WHAT,), "checkpoints", "", "numerics settings"),
        (cost.MEMORY, "cost", "", "export numerics resume settings"),
    ],
)
def test_a_trial_keeps_the_checks_that_can_show_its_symptom(symptom, part, check, spared):
    assert needless_checks(Finding("no-go", None, "", symptom, part=part, check=check)) == set(spared.split())
