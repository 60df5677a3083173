"""Script workloads, and rows with several checks, as far as they need no torch."""

import json

import pytest

from tests.support.rows import a_check
from tests.support.stored import store
from zeromatrix.base.errors import UsageError
from zeromatrix.matrix import script
from zeromatrix.store.merge import merge
from zeromatrix.verdict.check import accept, check

CELL = "cpu-zero2(one)"
CONFIG = {
    "train_batch_size": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "sub_group_size": "auto"},
}


def with_script(work, line="train.py --deepspeed {ds_config}", top=(), **keys):
    for name, text in {"train.py": "import parts.layer", "parts/layer.py": "", "ds.json": json.dumps(CONFIG)}.items():
        work.write(name, text)
    work.matrix({"one": ["torch"]}, workloads={"mlp": {"script": line, "ds_config": "ds.json", **keys}}, **dict(top))


def row(work):
    return merge(work.project).rows[0]


@pytest.mark.parametrize(
    "typed",
    [
        "train.py --to 'a b' {stage}",
        "python3 -u train.py \\\n  --to 'a b' \\\r\n {stage}\n",
        'train.py \\ --to "a b" {stage}',
    ],
)
def test_a_line_as_people_type_it(typed):
    assert script.filled(script.parse(typed), {"stage": "x y"}) == ["train.py", "--to", "a b", "x y"]


def test_other_braces_stay():
    words = script.parse("""a.py '{"use_reentrant": false}' '{question}' ${output} --o={output}""")
    assert script.filled(words, {"output": "o"})[1:] == ['{"use_reentrant": false}', "{question}", "${output}", "--o=o"]


@pytest.mark.parametrize(
    ("line", "keys", "cause"),
    [
        ("trian.py", {}, "no file 'trian.py'; did you mean 'train.py'"),
        ("A=1 bash trian.sh", {}, "no file 'trian.sh'"),
        ("A=1", {}, "names no script"),
        ("train.py | tee log", {}, "needs a shell"),
        ("train.py 'open", {}, "no closing quotation"),
        ("train.py {ds-config}", {}, "did you mean 'ds_config'"),
        ("train.py {ds_config}", {"ds_config": None}, "the workload has no `ds_config`"),
        ("train.py", {"module": "train.py"}, "not both"),
        ("train.py", {"checks": {"resum": False}}, "did you mean 'resume'"),
    ],
)
def test_a_wrong_workload_names_the_cause(work, line, keys, cause):
    with_script(work, line, **keys)
    with pytest.raises(UsageError, match=rf"matrix.yaml:\d+: .*{cause}"):
        _ = work.project


def test_its_config_changes_only_in_the_stage(work):
    with_script(work)
    assert work.project.all_tasks()[0].ds_config == {
        **CONFIG,
        "zero_optimization": {"stage": 2, "sub_group_size": "auto"},
    }


@pytest.mark.parametrize("line", ["train.py", "-m train"])
@pytest.mark.parametrize("file", ["train.py", "parts/layer.py"])
def test_its_files_are_in_its_definition(work, line, file):
    with_script(work, line)
    store(work, CELL)
    work.write(file, "# edited")
    assert "out of date" in row(work).error


def test_a_workload_may_narrow_the_stages(work, index):
    index.add("torch", "1.0", code="raise ImportError('tiny')")
    with_script(work, top={"stages": [2, 3]}, stages=3)
    assert "cpu-zero2(one): skipped: no workload has this stage" in work.run("run", expect=1).out
    assert [line["stage"] for line in work.csv()] == ["3"]
    work.nox("-s", "cpu-zero2")


def test_a_script_that_stops_compiling_is_no_go(work):
    with_script(work)
    store(work, CELL, backend="inductor", dtype="bf16")
    accept(work.project)
    store(work, CELL, backend="none", dtype="bf16", breaks=(), graphs=None)
    assert check(work.project).outcome == "no-go"


def test_the_nearest_level_turns_a_check_on_or_off(work):
    work.matrix(
        {"one": {"install": "a", "numerics": True}},
        checks={"numerics": False, "leak": False, "resume": False},
        workloads={"mlp": {"checks": {"leak": True}}},
    )
    assert [name for name, on in work.project.all_tasks()[0].checks.items() if not on] == ["resume"]


def test_one_known_fault_never_hides_another(work):
    def status(*known):
        work.matrix({"one": ["torch"]}, known_failures=[{**entry, "reason": "bug"} for entry in known])
        return row(work).status, row(work).phase

    status()
    store(work, CELL, checks=[a_check("gradients", "failed"), a_check("update"), a_check("export", "failed")])
    assert status() == ("failed", "numerics")
    assert status({"check": "gradients"}) == status({"error": "gradients is off"}) == ("failed", "checkpoint")
    assert status({"check": "gradients"}, {"check": "export", "error": "other"}) == ("failed", "checkpoint")
    assert status({"check": "gradients"}, {"check": "export"}, {"check": "update"})[0] == "xfailed"
    assert "update passes, but is listed as a known failure" in row(work).note


def test_a_passing_check_that_becomes_a_known_failure_is_no_go(work):
    work.matrix({"one": ["torch"]}, known_failures=[{"error": "is off", "reason": "bug"}])
    store(work, CELL, checks=[a_check("update"), a_check("export", "failed")])
    accept(work.project)
    assert check(work.project).outcome == "go"
    store(work, CELL, checks=[a_check("update", "failed"), a_check("export", "failed")])
    assert check(work.project).outcome == "no-go"


def test_a_file_that_an_argument_names_counts_unless_the_script_writes_it(work, index):
    index.add("torch", "1.0", code="open('train.log', 'a').write('more')\nraise ImportError('tiny')")
    work.write("recipe.yaml", "lr: 1")
    work.write("train.log", "")
    with_script(work, "train.py --recipe=recipe.yaml --log train.log")
    work.run("run", expect=1)
    assert row(work).status == "failed"
    work.write("recipe.yaml", "lr: 2")
    assert row(work).error.startswith("out of date: recipe.yaml")
