"""pyproject.toml as a stack's requirements, loose requirements, and packages that build against torch."""

import inspect
import io
import itertools
import tarfile

import pytest

from tests.support.index import Index, source_tree, wheel
from zeromatrix.base.errors import StackFault, UsageError
from zeromatrix.environment.priorities import in_pips_order
from zeromatrix.matrix import requirement_files, requirements

PROJECT = """
    [project]
    name = "Team_Tools"
    version = "1"
    dependencies = ["torch"]
    [project.optional-dependencies]
    Fast = ["kernels>=1"]
    all = ["team-tools[fast]", "absent; python_version < '3'"]
    [dependency-groups]
    base = ["tracker"]
    train = [{include-group = "base"}]
"""


def listed(work, entry):
    listing = requirement_files.read(requirement_files.reference(entry), work.folder)
    return [each.requirement.text for each in listing.packages]


def installed(work, stack, code="pass"):
    """The versions in that stack, and what `code` prints there."""
    names = "print(*sorted(f'{each.name}=={each.version}' for each in metadata.distributions()))"
    ask = f"from importlib import metadata\n{names}\n{code}"
    versions, *said = work.run("shell", stack, "--", "python", "-c", ask).out.splitlines()
    return versions.split(), *said


def test_extras_and_groups_are_chosen_by_name(work):
    work.write("pyproject.toml", PROJECT)
    assert listed(work, "pyproject.toml") == ["torch"]
    assert set(listed(work, "./pyproject.toml [all, train]")) == {
        "torch",
        "tracker",
        "kernels>=1",
        "absent; python_version < '3'",
    }


@pytest.mark.parametrize(
    ("entry", "more", "said"),
    [
        ("pyproject.toml[fsat]", "", "no extra or group 'fsat'; did you mean 'fast'"),
        ("pyproject.toml[loop]", 'loop = [{include-group = "loop"}]', "[Cc]yclic"),
        ("pyproject.toml", "[oops", "pyproject.toml: Expected"),
        ("pyproject.toml", '[tool.uv.sources]\ntorch = {index = "gone"}', "the index 'gone'"),
        ("pyproject.toml", "[tool.uv]\nindex = 3", "wrong form"),
    ],
)
def test_a_mistake_is_named(work, entry, more, said):
    work.write("pyproject.toml", inspect.cleandoc(PROJECT) + f"\n{more}")
    with pytest.raises(UsageError, match=said):
        listed(work, entry)


def test_uvs_torch_backend_and_its_date_are_followed(work):
    settings = '[tool.uv]\nexclude-newer = "2026-06-01T00:00:00Z"\n[tool.uv.pip]\ntorch-backend = "cu126"'
    work.write("pyproject.toml", f"{inspect.cleandoc(PROJECT)}\n{settings}")
    (torch,) = requirement_files.read(requirement_files.reference("pyproject.toml"), work.folder).packages
    assert torch.index.endswith("/whl/cu126") and torch.options.flags == ("--exclude-newer=2026-06-01T00:00:00Z",)


def test_a_row_says_that_the_torch_backend_auto_is_not_followed(work, index):
    index.add("torch", "1.0", code="raise ImportError('the default one')")
    work.write("pyproject.toml", '[project]\nname = "a"\ndependencies = ["torch"]\n[tool.uv]\ntorch-backend = "auto"')
    work.matrix({"one": ["-r pyproject.toml"]})
    (row,) = work.run("run", "--json", expect=1).json
    assert "the default one" in row["error"] and 'torch-backend = "auto" is not followed' in row["note"]


def test_it_installs_the_project_itself_and_follows_tool_uv(work, index):
    for name in ("torch", "kernels", "tracker", "inner"):
        index.add(name, "9.0", ["inner>=9"] * (name == "torch"))
    source_tree(work.folder, "team-tools", "1", ["torch"], code="WHO = 'the team'")
    source_tree(work.folder / "libs/tracker", "tracker", "0.3")
    file, data = wheel("inner", "2.0")
    (work.folder / "wheels").mkdir()
    (work.folder / "wheels" / file).write_bytes(data)
    with Index() as vendor, Index() as private:
        vendor.add("torch", "2.0", ["inner>=9"])
        private.add("kernels", "1.5")
        tables = f"""
            [tool.uv]
            find-links = ["wheels"]
            override-dependencies = ["inner==2.0"]
            index = [{{name = "vendor", url = "{vendor.url}", explicit = true}}, {{url = "{private.url}"}}]
            [tool.uv.sources]
            torch = [
                {{path = "gone", marker = "sys_platform == 'darwin'"}},
                {{index = "vendor", marker = "sys_platform == 'linux'"}},
            ]
            tracker = {{path = "libs/tracker", editable = true}}
        """
        backend = (work.folder / "pyproject.toml").read_text()
        work.write("pyproject.toml", "\n".join(map(inspect.cleandoc, [backend, PROJECT, tables])))
        work.matrix({"one": ["pyproject.toml[fast,train]"]})
        found = installed(work, "one", "import team_tools; print(team_tools.WHO)")
    # The public index has a later `kernels`, which uv would not take either.
    assert found == (["inner==2.0", "kernels==1.5", "team-tools==1", "torch==2.0", "tracker==0.3"], "the team")


@pytest.mark.parametrize(("lines", "wanted"), [(["data", "models"], ("28", "1")), (["data", "models<99"], ("1", "29"))])
def test_of_two_loose_requirements_the_earlier_or_capped_one_wins_as_with_pip(lines, wanted):
    """Only the first release of either goes with a later one of the other, and the newest `data` with none."""

    def resolve(constraints):
        limits = list(map(requirements.parse, constraints))
        for models, data in itertools.product(range(29, 0, -1), range(28, 0, -1)):
            pins = {"data": str(data), "models": str(models)}
            if 1 in (data, models) and all(each.allows(pins[each.name]) for each in limits):
                return pins
        raise StackFault("no solution")

    found = in_pips_order(list(map(requirements.parse, lines)), resolve([]), {"data": "29", "models": "29"}, resolve)
    assert (found["data"], found["models"]) == wanted


def extension(folder, name, declares=False, first=""):
    """A source tree whose build imports torch, and writes that torch's version into the package."""
    source_tree(folder, name, "1.0", ["torch"])
    built = f"import torch\n{first}\nopen('code.py', 'w').write(f'BUILT_FOR = {{torch.__version__!r}}')\n"
    (folder / "backend.py").write_text(built + (folder / "backend.py").read_text())
    (folder / "code.py").unlink()  # it would hide the standard library's
    project = (folder / "pyproject.toml").read_text()
    (folder / "pyproject.toml").write_text(project.replace("[]", '["torch>=1"]') if declares else project)
    return folder


def publish(index, folder, name):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        archive.add(folder, f"{name}-1.0")
    index.files[f"{name}-1.0.tar.gz"] = data.getvalue()


def test_each_torch_gets_its_own_build(work, index, tmp_path):
    for version in ("1.0", "2.0", "3.0"):
        index.add("torch", version)
    index.add("wrapper", "1.0", ["declaring"])
    publish(index, extension(tmp_path / "a", "silent"), "silent")
    publish(index, extension(tmp_path / "b", "declaring", declares=True), "declaring")
    (extension(work.folder / "local", "local") / "setup.cfg").unlink()  # uv can't even ask it for its name
    work.matrix({f"t{each}": ["silent", "wrapper", "./local", f"torch=={each}.0"] for each in (1, 2)})
    code = "import silent, declaring, local; print(silent.BUILT_FOR, declaring.BUILT_FOR, local.BUILT_FOR)"
    assert [installed(work, stack, code)[1] for stack in ("t1", "t2")] == ["1.0 1.0 1.0", "2.0 2.0 2.0"]


@pytest.mark.parametrize(
    ("name", "first", "status", "said"),
    [
        ("flash_attn", "", "error", "flash-attn can be built only for a GPU, and this run has none; try a machine"),
        ("fused", "raise OSError('CUDA_HOME is not set')", "error", "fused needs a device's toolkit to build"),
        ("broken", "torch.gone", "failed", "no attribute 'gone'"),
    ],
)
def test_a_build_that_needs_a_device_is_not_the_stacks_fault(work, index, tmp_path, name, first, status, said):
    index.add("torch", "1.0")
    publish(index, extension(tmp_path / "source", name, first=first), name)
    work.matrix({"one": ["torch==1.0", name]})
    work.run("run", expect=3 if status == "error" else 1)
    assert work.row()["status"] == status and said in work.row()["error"]
