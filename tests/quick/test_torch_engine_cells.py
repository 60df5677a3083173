"""`ddp` and `fsdp2` beside the ZeRO stages, in all that needs no torch."""

import json
import re

import pytest

from tests.support.rows import a_check
from tests.support.stored import a_break, outcomes, store
from zeromatrix.actions import faults
from zeromatrix.actions.sides.naming import default_sides
from zeromatrix.actions.sides.request import Request, present_project
from zeromatrix.base.errors import UsageError
from zeromatrix.experiments.spec import Measured
from zeromatrix.model.records import Key, Result, Row
from zeromatrix.pages import badges, names, ownership
from zeromatrix.verdict import baseline
from zeromatrix.verdict.check import accept, check

WORDS = ("zero2", "ddp", "fsdp2")


@pytest.fixture
def engines(work):
    work.matrix({"old": ["torch"], "new": ["torch"]}, extra_stages=["fsdp2", "ddp"])
    return work


def store_each(work, stack):
    for word in WORDS:
        store(work, f"cpu-{word}({stack})", breaks=[a_break(1)], deepspeed="0.20.3" * (word == "zero2"))


def test_extra_stages_have_sessions_that_run_only_when_named(engines):
    listed = engines.run("list", "--json", "*(old)").json
    assert [(each["name"], each["stage"], each["default"]) for each in listed if each["stage"]] == [
        ("cpu-zero2(old)", 2, True),
        ("cpu-ddp(old)", "ddp", False),
        ("cpu-fsdp2(old)", "fsdp2", False),
    ]
    assert [each["session"] for each in engines.nox("--list", "--json", "-s", "cpu-ddp(new)").json] == ["cpu-ddp(new)"]
    assert [job["sessions"] for job in engines.run("ci").json["include"]] == [["cpu-zero2(old)"], ["cpu-zero2(new)"]]


def test_an_engine_under_stages_is_in_ci(work):
    work.matrix({"one": ["torch"]}, stages=["ddp", 3])
    assert work.run("ci").json["include"][0]["sessions"] == ["cpu-zero3(one)", "cpu-ddp(one)"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text.replace(",ddp,", ",DDP,").replace(",fsdp2,", ", Fsdp2 ,").replace(",2,", ",2.0,"),
        lambda text: "\ufeff" + text.replace(",", ";").replace(";2;", ";2,00;").replace("\n", "\r\n"),
    ],
)
def test_a_baseline_keeps_the_engines(engines, save):
    store_each(engines, "old")
    accept(engines.project)
    path = baseline.path_of(engines.project)
    path.write_text(save(path.read_text()), encoding="utf-8")
    assert [key.stage for key in baseline.read(path)] == [2, "ddp", "fsdp2"]
    assert check(engines.project).outcome == "go"
    store(engines, "cpu-fsdp2(old)", breaks=[a_break(1), a_break(2)])
    assert {each.key.stage for each in check(engines.project).findings if each.level == "no-go"} == {"fsdp2"}


@pytest.mark.parametrize("stage", ["fsdp", "4", "2.5", "ddp.0"])
def test_a_wrong_stage_in_a_baseline_names_the_choices(engines, stage):
    store(engines, "cpu-ddp(old)")
    accept(engines.project)
    path = baseline.path_of(engines.project)
    path.write_text(path.read_text().replace(",ddp,", f",{stage},"))
    with pytest.raises(UsageError, match=f":2: {stage} is not a ZeRO stage or an engine; choose from .* fsdp2"):
        baseline.read(path)


def test_the_pages_have_a_column_and_a_badge_for_each_engine(engines):
    store_each(engines, "old")
    assert re.search(r"ZeRO-2 +\| DDP +\| FSDP2", engines.run("report").out)
    assert [row["stage"] for row in engines.csv() if row["stack"] == "old"] == ["2", "ddp", "fsdp2"]
    assert re.findall(r"### (\S+) graph", (engines.results / "matrix.md").read_text()) == ["ZeRO-2", "DDP", "FSDP2"]
    page = (engines.results / "index.html").read_text()
    assert 'id="cpu-old-fsdp2-mlp"' in page and "DeepSpeed 0.20.3<" in page
    assert json.loads((engines.results / "badges/cpu-old-ddp-mlp.json").read_text())["label"] == "DDP graph breaks"


def test_a_parity_badge_without_deepspeed_does_not_name_it(work):
    work.matrix({"one": ["torch"]}, stages=["ddp"], parity=True)
    checks = [a_check("numerics", workload="parity:mlp:ddp")]
    row = store(work, "cpu-parity(one)", items=outcomes("parity:mlp:ddp", ranks="passed"), checks=checks)
    work.run("report")
    name = f"badges/{badges.slug(row.key)}.json"
    assert json.loads((work.results / name).read_text())["label"] == "DDP parity"
    assert ownership.is_ours(work.results / name, name)


def test_compare_takes_an_engine_as_its_stage(engines):
    store_each(engines, "old")
    store_each(engines, "new")
    store(engines, "cpu-fsdp2(new)", "failed", error="boom")
    assert [
        row["new"]["stage"] for row in engines.run("compare", "old", "new", "--stage=DDP", "--json").json["rows"]
    ] == ["ddp"]
    engines.run("compare", "old", "new", "--stage=fsdp2", expect=1)
    assert "choose from 0, 1, 2, 3, ddp, fsdp2" in engines.run("compare", "old", "new", "--stage=fsdp", expect=2).err


@pytest.mark.parametrize(
    ("options", "absent"),
    [(["--stage=2", "--stage=ddp"], "DDP"), (["--workload=mlp", "--workload=sft"], "the workload sft")],
)
def test_compare_cannot_tell_for_what_was_named_and_never_ran(engines, options, absent):
    store(engines, "cpu-zero2(old)")
    store(engines, "cpu-zero2(new)")
    engines.run("compare", "old", "new", options[0])
    assert f"neither side has a result for {absent}" in engines.run("compare", "old", "new", *options, expect=3).out


@pytest.mark.parametrize("command", [["upgrade", "old", "new"], ["parity", "old"]])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--stage=2", "--stage=ddp"], "no workload runs at DDP"),
        (["--workload=mlp", "--workload=transformer"], "the workload transformer runs at none of these stages"),
    ],
)
def test_a_named_stage_or_workload_is_never_left_out_in_silence(work, command, options, cause):
    work.matrix(
        {"old": ["torch"], "new": ["torch"]}, workloads={"mlp": {"stages": [2]}, "transformer": {"stages": [3]}}
    )
    assert cause in work.run(*command, *options, expect=2).err
    assert not work.runs()


def test_parity_leaves_out_a_default_workload_of_another_stage(work, index):
    index.add("torch", "1.0", code="raise ImportError('none')")
    work.matrix({"one": ["torch"]}, workloads={"mlp": {"stages": ["ddp"]}, "transformer": {"stages": [3]}})
    done = work.run("parity", "one", "--stage=ddp", "--ranks=1", "--json", expect=3)
    assert [(row["stage"], row["workload"]) for row in done.json["rows"]] == [("ddp", "mlp")]
    assert "cpu-ddp(one) mlp [1 rank]: failed" in done.err


@pytest.mark.parametrize(
    ("source", "typed", "family"),
    [
        ("import torch", ["--", "train.py"], "cpu-ddp"),
        ("import torch\nfully_shard(model)", ["--", "torchrun", "train.py"], "cpu-fsdp2"),
        ("import accelerate\naccelerate.Accelerator()", [], "cpu-ddp"),
    ],
)
@pytest.mark.parametrize("listed", ["", "torch==2.8.0"])
def test_init_adds_no_deepspeed_for_a_script_without_it(work, source, typed, family, listed):
    work.write("train.py", source)
    if listed:
        work.write("requirements.txt", listed)
    work.run("init", *typed)
    (session,) = work.project.select([])
    assert session.family == family
    assert [each.requirement.name for step in session.stack.install_steps for each in step] == ["torch"]


@pytest.mark.parametrize(("stage", "of_deepspeed"), [("zero2", True), ("ddp", False)])
def test_an_upgrade_names_deepspeeds_faults_only_where_it_trains(engines, stage, of_deepspeed):
    project = engines.project
    (task,) = project.tasks(project.select([f"cpu-{stage}(old)"])[0])
    old, new = (
        [Measured(project, task, Result(Row.of(task.key, "passed")), packages)]
        for packages in (
            {"deepspeed": "0.18.2", "transformers": "4.45.2"},
            {"deepspeed": "0.20.3", "transformers": "5.27.1"},
        )
    )
    hits = [each.hit for each in faults.of_upgrade(old, new)]
    assert any(hit.fault.package == "deepspeed" for hit in hits) == of_deepspeed
    assert any("zero_optimization" in text for hit in hits for text in hit.settings) == of_deepspeed
    assert stage != "ddp" or "token-mean" in [hit.fault.entry.cause for hit in hits]


def test_a_stack_named_python_is_not_the_python_on_path(work):
    work.matrix({"python": ["torch"]})
    request = Request(work.folder / "matrix.yaml", ranks=2)
    assert [side.title for side in default_sides(request, present_project(request))] == ["python"]


@pytest.mark.parametrize(
    ("stack", "trial", "expected"),
    [
        ("./a.txt+ranks-2", "upgrade", "cpu-ddp(./a.txt) sft [2 ranks]"),
        ("prod+script+torch-2.8.0+cpu", "upgrade", "cpu-ddp(prod+torch-2.8.0+cpu) sft"),
        ("prod+steps-2", "with", "cpu-ddp(prod+steps-2) sft"),
    ],
)
def test_a_progress_line_puts_a_trials_name_into_words(stack, trial, expected):
    assert names.run(Key("cpu", stack, "ddp", "sft"), trial) == expected


def test_the_later_steps_have_one_name_in_any_list():
    assert names.questions(["leak", "export", "later-steps"]) == "leak, export, the later steps"
