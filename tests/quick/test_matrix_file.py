import codecs
import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.workspace import ROOT
from zeromatrix.actions.init.writing import json_schema
from zeromatrix.base.errors import UsageError
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project

CLEAN = """\
version: 1
stages: [2]
indexes:
  intel-xpu: https://example.invalid/xpu/
accelerators:
  cpu:
    dtype: bf16
    stacks:
      one:
        python: "3.10"
        install: [torch==2.3.1]
"""


def definitions(work):
    project = work.project
    return {
        str(task.key): Definitions(project).of(task) for session in project.sessions for task in project.tasks(session)
    }


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("stages:", "stagse:", 2, ["'stagse'", "did you mean 'stages'"]),
        ("[2]", "[2, 4]", 2, ["stages[1]", "4 is not a ZeRO stage"]),
        ("[2]", "[two]", 2, ["stages[0]", "two is not a ZeRO stage", "ddp, fsdp2"]),
        ("  cpu:", "  cdua:", 6, ["'cdua'", "did you mean 'cuda'"]),
        ("bf16", "bfloat16", 7, ["accelerators.cpu.dtype", "did you mean 'bf16'"]),
        ("      one:", "      My Stack:", 9, ["'My Stack'", "did you mean 'my-stack'"]),
        ('python: "3.10"', "pyhton: 3.10", 10, ["stacks.one.pyhton", "'3.10'", "did you mean 'python'"]),
        ('"3.10"', "three", 10, ["'three' is neither a version"]),
        ('python: "3.10"', "install: [a]", 11, ["duplicate key 'install', first on line 10"]),
        ("torch==2.3.1", "torch=2.3.1", 11, ["install[0]", "'torch=2.3.1'", "did you mean 'torch==2.3.1'"]),
        ("torch==2.3.1", "--pre", 11, ["pip's options"]),
        ("torch==2.3.1", "{index: intel-xp, packages: [a]}", 11, ["'intel-xp'", "did you mean 'intel-xpu'"]),
        ("torch==2.3.1", "{then: [{index: nope, packages: a}]}", 11, ["install[0].then[0].index", "'nope'"]),
        ("torch==2.3.1", "{index: intel-xpu, packages: [./here]}", 11, ["can't be tied"]),
        ("[torch==2.3.1]", "[]", 9, ["needs `install`, `environment` or `inherit`"]),
        ("version: 1", "version: 2", 1, ["version 2"]),
        ("version: 1", "workloads: {mpl: {}}", 1, ["did you mean 'mlp'"]),
        ("version: 1", "workloads: {mine: {module: gone.py}}", 1, ["no file 'gone.py'"]),
        ("version: 1", "known_failures: [{reason: r, error: e, stack: onee}]", 1, ["did you mean 'one'"]),
        ("version: 1", "known_failures: [{reason: r}]", 1, ["known_failures[0].error", "required"]),
        ("version: 1", "tolerance: nan", 1, ["tolerance"]),
        ("    dtype", "\tdtype", 7, ["not valid YAML", "tabs"]),
    ],
)
def test_a_wrong_file_gets_one_message(work, old, new, line, words):
    (work.folder / "matrix.yaml").write_text(CLEAN.replace(old, new))
    with pytest.raises(UsageError) as raised:
        _ = work.project
    assert f"matrix.yaml:{line}:" in str(raised.value)
    assert [word for word in words if word not in str(raised.value)] == [], raised.value


def test_both_fronts_exit_2_before_installing(work, index):
    work.matrix({"one": ["torch"]}, stages=[4])
    for done in (work.run("run", expect=2), work.nox(expect=2)):
        assert len(done.text.splitlines()) == 1
    assert index.requests == []


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace('"3.10"', "3.10").encode(),
        CLEAN.replace("stages", "Stages")
        .replace("cpu:", "CPU:")
        .replace("bf16", "BF16")
        .replace("torch", "Torch")
        .encode(),
        CLEAN.replace("[2]", "2").replace("[torch==2.3.1]", "torch == 2.3.1").encode(),
        ("x-base: &base {python: 3.10}\n" + CLEAN.replace('python: "3.10"', "<<: *base")).encode(),
        b"---\n" + CLEAN.encode() + b"...\n",
    ],
)
def test_files_as_people_save_them(work, saved):
    work.write("matrix.yaml", CLEAN)
    clean = definitions(work)
    (work.folder / "matrix.yaml").write_bytes(saved)
    assert definitions(work) == clean
    assert work.project.stacks[0].settings.python == "3.10"


def many_stacks(count):
    return "stages: [0, 1, 2, 3]\naccelerators:\n cpu:\n  stacks:\n" + "".join(
        f"   s{n}: {{install: a}}\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * (2 << 20), "limit of 1 MiB"),
        ("a: " + "[" * 100_000, "limit of 32"),
        ("a: &a [*a]", "limit of 32"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "limit of 200000"),
        (many_stacks(2501), "limit of 10000"),
        ("", "accelerators: this key is required"),
        ("- a list", "expected a mapping"),
        ("a: caf\xe9", "save the file as UTF-8"),
    ],
    ids=lambda value: value[:20],
)
def test_limits(work, text, cause):
    (work.folder / "matrix.yaml").write_bytes(text.encode("latin-1"))
    with pytest.raises(UsageError, match=cause):
        _ = work.project


def test_the_nearest_level_wins_env_merges_and_lists_replace(work):
    work.write(
        "matrix.yaml",
        """
        stages: [0, 1]
        steps: 4
        backend: top
        env: {A: top, B: top, C: top}
        workloads: {mlp: {backend: workload, env: {C: workload}}}
        accelerators:
          cpu:
            steps: 5
            env: {B: accelerator}
            stacks:
              one: {install: a, stages: [3], backend: stack, env: {A: null}}
              suites: {install: a, stages: []}
        """,
    )
    project = work.project
    assert [session.name for session in project.sessions] == ["cpu-zero3(one)", "cpu-ops(one)", "cpu-ops(suites)"]
    (task,) = project.tasks(project.sessions[0])
    assert (task.backend, task.measured_steps) == ("workload", 5)
    assert task.env == {"A": None, "B": "accelerator", "C": "workload"}


WORDS = st.sampled_from(
    [
        "stages",
        "install",
        "index",
        "packages",
        "then",
        "env",
        "python",
        "ops",
        "unit",
        "ci",
        "stacks",
        "cpu",
        "2",
        "a==1",
        "./x",
        "git+x://y@z",
    ]
)
VALUES = st.recursive(
    st.none() | WORDS | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)


@given(key=WORDS, value=VALUES, depth=st.integers(0, 2))
def test_any_value_loads_or_is_refused_with_its_line(work, key, value, depth):
    document = yaml.safe_load(CLEAN)
    cpu = document["accelerators"]["cpu"]
    [document, cpu, cpu["stacks"]["one"]][depth][key] = value
    work.write("matrix.yaml", yaml.safe_dump(document))
    try:
        assert all(len(found) == 16 for found in definitions(work).values())
    except UsageError as error:
        assert str(error).partition("matrix.yaml:")[2][0].isdigit()


@pytest.mark.parametrize("path", [ROOT / "matrix.yaml", *ROOT.glob("examples/*/matrix.yaml")])
def test_shipped_files_load_and_fit_the_schema(path):
    assert Project.load(path).sessions
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(json_schema()))


def test_the_schema_refuses_a_misspelt_key():
    with pytest.raises(jsonschema.ValidationError, match="pyhton"):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("python", "pyhton")), json.loads(json_schema()))


def test_the_default_cells_are_two_stacks_at_two_stages():
    names = {session.name for session in Project.load(ROOT / "matrix.yaml").select([])}
    assert names == {f"cpu-zero{stage}({stack})" for stage in (2, 3) for stack in ("torch2.13", "ipex2.8")}
