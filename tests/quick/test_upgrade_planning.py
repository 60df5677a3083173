"""What an upgrade runs: both sides afresh, and on two ranks where they fit."""

import json
import os

import pytest

SCRIPT = ["--json", "--no-search", "--", "train.py", "--deepspeed", "ds.json"]


@pytest.fixture
def team(work, index):
    """Its torch says why it can't be imported, which is all that these runs need."""
    index.add("torch", "1.0", code="import os; raise ImportError('one' + os.environ.get('DATA', ''))")
    work.write("train.py", "")
    work.write("ds.json", '{"zero_optimization": {"stage": 2}}')
    work.write("old.txt", "torch==1.0")
    work.write("new.txt", "torch")
    return work


def upgrade(team, *options, **more):
    return team.run("upgrade", "old.txt", "new.txt", *options, *SCRIPT, expect=1, **more).json


def errors(answer):
    return [side["error"].rpartition(" ")[2] for side in answer["rows"][0].values()]


def test_a_new_release_and_a_changed_variable_are_measured_afresh_unless_the_user_resumes(team, index):
    assert errors(upgrade(team)) == ["one", "one"]
    assert errors(upgrade(team, env={"DATA": "-more"})) == ["one-more", "one-more"]
    assert "installing" not in (team.runs()[-1] / "log.txt").read_text()
    index.add("torch", "2.0", code="raise ImportError('two')")
    resumed = upgrade(team, "--resume")
    assert errors(resumed) == ["one-more", "one-more"] and "reused 2 stored runs" in json.dumps(resumed["not_checked"])
    fresh = upgrade(team)
    assert errors(fresh) == ["one", "two"] and "reused" not in json.dumps(fresh["not_checked"])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
@pytest.mark.parametrize(
    ("sizes", "options", "ranks"),
    [
        ({}, [], 2),
        ({}, ["--ranks=1"], 1),
        ({"train_batch_size": "auto", "train_micro_batch_size_per_gpu": 3}, [], 2),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}, [], 2),
        ({"train_batch_size": 6, "train_micro_batch_size_per_gpu": 2}, [], 1),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}, [], 1),
    ],
)
def test_the_default_is_two_ranks_where_the_batch_sizes_allow_it(team, sizes, options, ranks):
    team.write("ds.json", json.dumps({"zero_optimization": {"stage": 2}, **sizes}))
    answer = upgrade(team, *options)
    assert [side["ranks"] for side in answer["rows"][0].values()] == [ranks] * 2
    assert ("one rank only" in json.dumps(answer["not_checked"])) == (ranks == 1)


def test_one_core_or_a_stack_that_says_so_gets_one_rank(team):
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})}
    assert "one core" in json.dumps(upgrade(team, **one_core)["not_checked"])
    team.matrix({"prod": {"install": ["-r old.txt"], "ranks": 1}})
    assert upgrade(team)["rows"][0]["new"]["ranks"] == 1
