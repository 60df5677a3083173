"""Released DeepSpeed versions that break, or train wrongly and exit 0."""

import shlex

import pytest

from tests.support.index import source_tree
from tests.support.models import marked_lines, module, plant
from tests.support.workspace import commit, finish, shipped_stack, wait_for

pytestmark = pytest.mark.real
full = pytest.mark.full
STACKS = {
    "torch2.3": shipped_stack("torch2.3"),
    "torch2.8": {**shipped_stack("ipex2.8"), "install": ["torch==2.8.0", "deepspeed==0.18.6"]},
}
WRONG = ("failed", "numerics", "also wrong without compile")
PASSED = ("passed", "", "")


@full
@pytest.mark.parametrize(
    ("stack", "version", "stage", "expected"),
    [
        ("torch2.3", "0.17.4", 2, PASSED),
        ("torch2.3", "0.17.5", 2, ("failed", "import", "NameError: name '_disable_dynamo_if_unsupported'")),
        ("torch2.3", "0.17.6", 2, WRONG),
        ("torch2.3", "0.18.2", 2, WRONG),
        ("torch2.3", "0.18.3", 2, ("failed", "train", "next_functions")),
        ("torch2.3", "0.18.7", 2, ("failed", "import", "custom_fwd")),
        ("torch2.3", "0.14.4", 3, PASSED),
        ("torch2.8", "0.17.4", 2, PASSED),
        ("torch2.8", "0.17.4", 3, ("failed", "train", "call_setattr")),
        ("torch2.8", "0.17.5", 2, PASSED),
        ("torch2.8", "0.17.6", 2, WRONG),
        ("torch2.8", "0.17.6", 1, PASSED),
        ("torch2.8", "0.18.2", 2, WRONG),
        ("torch2.8", "0.18.3", 2, PASSED),
    ],
)
def test_the_ladders(real, stack, version, stage, expected):
    real.matrix({stack: STACKS[stack]}, stages=[stage])
    (row,) = real.run("run", "--with", f"deepspeed=={version}", "--json", expect=int(expected != PASSED)).json
    assert (row["stack"], row["status"], row["phase"]) == (f"{stack}+deepspeed-{version}", *expected[:2])
    assert expected[2] in row["error"]
    if expected == WRONG:
        assert row["weight_error"] == pytest.approx(0.87, abs=0.03)


@full
def test_an_upgrade_to_a_wrong_release_is_no_go(real):
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, stages=[2, 3])
    cell = "cpu-zero2(torch2.13)"
    real.run("run", cell)
    real.run("compare", "torch2.13", "torch2.13+deepspeed-0.17.6", "--stage=2", expect=3)
    last = real.run("run", cell, "--with", "deepspeed==0.17.6", expect=1).out.splitlines()[-1]
    assert last == "Compare: zeromatrix compare torch2.13 torch2.13+deepspeed-0.17.6 --stage=2"
    out = real.run(*shlex.split(last)[2:], expect=1).out
    assert "newly fails the `numerics` check" in out and "0.20.3" in out
    real.run("compare", "torch2.13", "torch2.13", "--stage=2")


@full
def test_bisect_names_the_first_wrong_release_and_survives_an_interrupt(real):
    real.matrix({"torch2.3": STACKS["torch2.3"]})
    command = ["bisect", "cpu-zero2(torch2.3)", "deepspeed", "0.17.4", "0.18.2", "--json"]
    first = real.start(*command)
    wait_for(real.runs)
    first.terminate()
    finish(first, 130)
    done = real.run(*command)
    assert [done.json[name] for name in ("first_bad", "last_good", "not_judged")] == ["0.17.6", "0.17.4", ["0.17.5"]]
    assert "0.17.4) mlp: passed in an earlier run" in done.err and "0.17.5 could not be judged" in done.err


@full
def test_bisect_walks_the_commits_of_a_checkout(real):
    repository = real.folder / "layers"
    codes = ["def act(x):\n    return x.tanh()"] * 2 + ["def act(x):\n    print('debug')\n    return x.tanh()"] * 2
    commits = [commit(source_tree(repository, "layers", "1", code=code), str(at)) for at, code in enumerate(codes)]
    real.write("mine.py", module(top="import layers", forward="x = layers.act(x)"))
    stack = shipped_stack("torch2.13")
    real.matrix(
        {"one": {**stack, "install": [*stack["install"], "./layers"]}}, workloads={"mine": {"module": "mine.py"}}
    )
    found = real.run("bisect", "cpu-zero2(one)", "layers", commits[0], "HEAD", "--json").json
    assert (found["last_good"], found["first_bad"]) == (commits[1][:10], commits[2][:10])


@full
def test_check_follows_edits_of_the_users_model(real):
    plant(real, module(forward='print("old")'))
    real.run("run")
    real.run("accept")

    real.write("mine.py", module(forward='# a comment\nprint("old")'))
    assert "out of date" in real.run("check", expect=3).out
    real.run("run")
    real.run("check")

    text = module(forward='print("old")\nx = x * 2\nprint("new")  # here')
    real.write("mine.py", text)
    real.run("run")
    assert f"mine.py:{marked_lines(text)[0]}:" in real.run("check", expect=1).out
