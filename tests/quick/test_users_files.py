"""zeromatrix changes and removes only what it wrote."""

import os
import re
import shutil
from dataclasses import replace

import pytest

from tests.support.stored import store
from tests.support.workspace import ROOT
from zeromatrix.actions.compare import compare
from zeromatrix.experiments.runs import Runs
from zeromatrix.model.records import Item
from zeromatrix.pages.answers import files, upgrade
from zeromatrix.verdict.answer import Culprit, SearchResult

CELL, PINS = "cpu-zero2(one)", "upgrade-requirements.txt"
OWN = [
    *("index.html", "matrix.csv", "matrix.md", "junit.xml", "tests.csv", "steps.csv", ".gitignore"),
    *("upgrade.html", "upgrade.md", PINS, "badges/coverage.svg", "badges/cpu-one-zero2-mlp.json", "causes/a/b.py"),
    *("runs/Dec29_15-05-54_node/events.out.tfevents.1", "runs/20990101T000000Z-0123abcd/events.out.tfevents.1"),
    *("runs/7/run.json", "runs/7/log.txt", "runs/.partial-download/part"),
]


RELEASED_HEADINGS = {
    "index.html": ("<title>.*</title>", "<title>ZeRO + torch.compile matrix</title>"),
    "matrix.md": ("## .*", "## ZeRO + torch.compile"),
    "upgrade.md": ("#### training: ", "### Training: "),
}


@pytest.fixture(autouse=True)
def project(work):
    work.matrix({"one": ["torch==1.0"], "two": ["torch==2.0"]}, features={})


def unsign(folder):
    """Makes the files what a release without checksums wrote."""
    for path in folder.rglob("*.*"):
        if path.is_file() and "runs" not in path.parts:
            path.write_text(re.sub(r"(?m)^.*Written by zeromatrix, checksum.*\n", "", path.read_text()))
    for name, (present, released) in RELEASED_HEADINGS.items():
        if (path := folder / name).exists():
            path.write_text(re.sub(present, released, path.read_text(), count=1))


def write_pins(work, text="torch==1.0\n"):
    found = SearchResult([Culprit("torch", "1.0", "2.0", "")], {"torch": "1.0"}, text)
    for stack in ("one", "two"):
        store(work, f"cpu-zero2({stack})")
    answer = replace(compare("one", "two", lambda: work.project, Runs()), search=found)
    files.write(work.results, upgrade.report(answer, work.results))
    return work.results / PINS


def with_cause(work, cause):
    item = Item(workload="features", name=cause, status="failed", cause=cause, script=f"print({cause!r})\n")
    store(work, "cpu-features(one)", "failed", items=[item])


def test_the_users_files_stay_and_the_output_is_named_beside_them(work):
    own = {work.write(f"results/{name}", f"my {name}\n"): f"my {name}\n" for name in OWN}
    os.utime(work.results / "runs/.partial-download", (0, 0))
    for stack in ("one", "one", "two"):
        store(work, f"cpu-zero2({stack})")
    report = work.run("report")
    assert "Results: results/matrix.zeromatrix.csv, results/index.zeromatrix.html" in report.out
    assert "results/index.html is not as zeromatrix wrote it" in report.err
    assert work.row("matrix.zeromatrix.csv", stack="one")["status"] == "passed"
    answer = work.run("compare", "one", "one")
    assert "Wrote results/upgrade.zeromatrix.html" in answer.err and f"results/{PINS} is not as" in answer.err
    assert "Removed 1 run folder" in work.run("clean", "--keep-runs=1").out
    assert {path: path.read_text() for path in own} == own

    (work.results / "index.html").unlink()
    work.run("report")
    assert [path.name for path in work.results.glob("index*")] == ["index.html"]


def test_links_and_folders_keep_their_names_and_targets(work):
    store(work, CELL)
    target = work.write("notes.txt", "mine")
    (work.results / "index.html").symlink_to(target)
    (work.results / "matrix.md").symlink_to("nowhere")
    (work.results / "matrix.csv").mkdir()
    (work.results / "baseline.csv").symlink_to("../accepted.csv")
    work.write("results/badges", "mine")
    (work.folder / "matrix.schema.json").symlink_to("elsewhere")
    for command in ("report", "accept", "init"):
        work.run(command)
    links = ("results/index.html", "results/matrix.md", "results/baseline.csv", "matrix.schema.json")
    assert all((work.folder / name).is_symlink() for name in links) and target.read_text() == "mine"
    assert "passed" in (work.folder / "accepted.csv").read_text()
    assert (work.results / "badges.zeromatrix/cpu-one-zero2-mlp.svg").exists()


def test_a_file_in_the_place_of_the_runs_stops_the_command_before_it_runs(work):
    work.write("results/runs", "mine")
    assert "runs is a file" in work.run("run", expect=2).err


@pytest.mark.parametrize("released", [False, True])
def test_its_own_files_are_refreshed_wherever_they_were_copied_from(work, tmp_path, released):
    write_pins(work, "--index-url https://${LOGIN}@example.invalid/?a=1&b=2\ntorch==1.0\n")
    with_cause(work, "stage=1")
    work.run("report", expect=1)
    shutil.copytree(shutil.move(work.results, tmp_path / "artifact"), work.results)
    if released:
        unsign(work.results)
        shutil.copy(ROOT / "tests/format1/shipped/matrix.csv", work.results)
    work.matrix({"one": ["torch==1.0"]}, features={})
    with_cause(work, "stage=2")
    assert "warning" not in work.run("report", expect=1).err + work.run("compare", "one", "one", expect=1).err
    assert not [*work.results.rglob("*.zeromatrix*"), *work.results.rglob("cpu-two*"), *work.results.glob(PINS)]
    assert [path.name for path in work.results.glob("causes/*/*")] == ["stage-2.py"]
    assert {row["stack"] for row in work.csv()} == {"one"}


def test_each_table_is_known_by_the_columns_that_it_was_released_with(work):
    key = "accelerator,stack,stage,workload"
    headers = {
        "breaks": f"{key},kind,owner,file,function,line,count,reason",
        "checks": f"{key},check,status,figure,limit,detail",
        "steps": f"{key},step,loss,grad_norm,used_norm,update_norm,lr,seconds,memory_mb",
        "suites": "accelerator,stack,suite,status,phase,error,torch,deepspeed,ipex,seconds,run,started,definition,"
        "note,trial,ranks,nodes",
        "matrix": (ROOT / "tests/format1/shipped/matrix.csv").read_text().splitlines()[0]
        + ",kind,optimizer_steps,tolerance,model_graphs,compile_error,not_checked,nodes",
        "features": "accelerator,stack,case,status,cause,figure,error",
        "tests": "accelerator,stack,test,status,error,seconds",
        "ops": "accelerator,stack,op,status,error",
        "hipify": "accelerator,stack,file,status,error",
    }
    tables = [work.write(f"results/{name}.csv", f"{header}\nstale\n") for name, header in headers.items()]
    work.run("report", expect=3)
    assert not [table.name for table in tables if "stale" in table.read_text()]


def test_what_the_user_edited_or_saved_under_another_name_is_theirs(work):
    pins = write_pins(work)
    with_cause(work, "stage=1")
    work.run("report", expect=1)
    script = work.results / "causes/cpu-one/stage-1.py"
    edited = [pins, script, work.results / "matrix.md", shutil.copy(script, script.with_name("saved.py"))]
    for path in edited[:3]:
        path.write_text(f"{path.read_text()}# my note\n")
    table = work.results / "matrix.csv"
    table.write_text(table.read_text().replace("\n", ",mine\n"))
    before = {path: path.read_text() for path in (*edited, table)}
    with_cause(work, "stage=2")
    work.run("report", expect=1)
    write_pins(work, "torch==0.9\n")
    assert {path: path.read_text() for path in before} == before


def test_pruning_keeps_a_run_folder_with_a_file_of_the_users(work):
    noted, plain, _ = (store(work, CELL, started=f"2026-01-0{day}T00:00:00.000000Z").run for day in "123")
    note = work.write(f"results/runs/{noted}/notes.md", "mine")
    assert work.run("clean", "--keep-runs=1", "--json").json["removed_runs"] == [plain] and note.exists()


@pytest.mark.parametrize("left", [[], ["log.txt"], ["rows.csv"]])
def test_a_run_folder_that_lost_its_files_still_counts_as_unreadable(work, left):
    store(work, CELL, started="2026-01-01T00:00:00.000000Z")
    folder = work.results / "runs" / store(work, CELL, "failed").run
    for path in list(folder.iterdir()):
        if path.name not in left:
            path.unlink()
    if "rows.csv" in left:
        folder.rename(folder.with_name("renamed"))
    assert "can't be read" in work.run("report", expect=3).out


def test_a_cache_folder_may_hold_the_users_own_folders(work, tmp_path):
    own = [work.write(f"disk/{name}/mine/data", "mine") for name in ("envs", "scratch", "tests")]
    work.run("clean", "--all", env={"ZEROMATRIX_CACHE": str(work.folder / "disk")})
    assert all(path.exists() for path in own)


@pytest.mark.parametrize("new", [f"results/{PINS}", "including.txt", "link.txt", "pinned"])
def test_the_pins_can_be_an_input_of_the_next_upgrade(work, index, new):
    index.add("torch", "1.0", code="raise ImportError('no torch')")
    pins = write_pins(work)
    before = pins.read_bytes()
    work.write("including.txt", f"-r results/{PINS}\n")
    (work.folder / "link.txt").symlink_to(pins)
    work.matrix({"one": ["torch==1.0"], **({"pinned": [f"-r results/{PINS}"]} if new == "pinned" else {})})
    done = work.start("upgrade", "one", new, "--no-search")
    err = done.communicate()[1]
    assert pins.read_bytes() == before and f"results/{PINS} is an input" in err and "no torch" in err
