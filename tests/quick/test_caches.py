"""The user's caches get a library's own downloads and nothing else. The libraries are the real ones."""

import gzip
import os
import subprocess
import sys

import pytest

from tests.support.sandbox import OFFLINE, Place, snapshot
from tests.support.services import Hub, Service
from zeromatrix.protocol.sandbox import Topic

FILES = {"config.json": b"{}", "model.safetensors": bytes(range(256)) * 999}


@pytest.fixture
def place(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "user/hf_home"))
    return Place(tmp_path)


@pytest.fixture
def hub(place, monkeypatch):
    with Hub(FILES) as served:
        monkeypatch.setenv("HF_ENDPOINT", served.url)
        yield served


def files_in(folder):
    return {path: facts for path, facts in snapshot(folder).items() if not path.is_dir()}


@pytest.mark.parametrize(
    "folder", ["hf_home", "hf_home/hub", "hf_home/datasets", "hf_home/datasets/downloads", ".triton"]
)
def test_checkpoints_that_a_script_rotates_in_a_cache_are_guarded(place, folder):
    (place.top / folder / "ckpt").mkdir(parents=True)
    (place.top / folder / "ckpt/old.pt").write_text("real")
    before = snapshot(place.top)
    place.run(
        f"os.chdir({str(place.top / folder)!r}); sh('rm -r ckpt; mkdir ckpt; touch ckpt/new.pt; ! ls ckpt/old.pt')"
    )
    assert snapshot(place.top) == before


DOWNLOAD = "import huggingface_hub as hub; folder = Path(hub.snapshot_download('team/model'))\n"


@pytest.mark.parametrize("uses_xet", [True, False])
def test_a_download_is_kept_and_what_the_script_does_to_it_is_not(place, hub, uses_xet):
    env = {} if uses_xet else {"HF_HUB_DISABLE_XET": "1"}
    place.run(DOWNLOAD, env=env)
    repository = place.top / "hf_home/hub/models--team--model"
    assert {file.name: file.read_bytes() for file in (repository / "snapshots" / hub.COMMIT).iterdir()} == FILES
    assert (repository / "refs/main").read_text() == hub.COMMIT
    assert any(path.startswith("/xorbs/") for _, path in hub.requests) == uses_xet
    before = {file: file.read_bytes() for file in files_in(repository)}
    spoiling = "(folder / 'config.json').write_text('mine'); shutil.rmtree(folder.parents[1])\n"
    out = place.run(DOWNLOAD + spoiling + DOWNLOAD + "print((folder / 'config.json').read_text())", env=env)
    assert out == "{}\n" and {file: file.read_bytes() for file in files_in(repository)} == before and hub.writes == []


def test_the_native_client_of_the_hub_cannot_upload(place, hub):
    place.run(f"import hf_xet; hf_xet.XetSession().new_upload_commit(endpoint={hub.url!r})", "error")
    assert hub.requests == [] and "hf_xet" in place.error


KNOB = "def encode(text):\n    open('/dev/stdout', 'a').write('.')\n    return [ord(letter) for letter in text]{}"
WAYS = {
    "map": "data = text().map(lambda row: {'ids': knob.encode(row['text'])})",
    "in processes": "data = text().map(lambda row: {'ids': knob.encode(row['text'])}, num_proc=2)",
    "a generator": "data = datasets.Dataset.from_generator(lambda: ({'ids': knob.encode(t)} for t in ('ab', 'cd')))",
}
TOKENIZING = """
import datasets, knob
text = lambda: datasets.load_dataset('text', data_files='data.txt', split='train')
{}
print(list(data['ids']))
"""


def with_knob(place, name, ending):
    """A package of that side. `datasets` knows it by its name alone."""
    site = place.scratch.parent / name / "site-packages"
    site.mkdir(parents=True)
    (site / "knob.py").write_text(KNOB.format(ending))
    return {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "PYTHONHASHSEED": "0"}


@pytest.mark.parametrize("way", WAYS)
def test_each_side_computes_its_own_tokens_once_and_the_users_cache_gets_none(place, way):
    (place.project / "data.txt").write_text("ab\ncd\n")
    code, old, new = TOKENIZING.format(WAYS[way]), with_knob(place, "old", ""), with_knob(place, "new", "[::-1]")
    # As in the sandbox, so that the function has the same hash.
    real_job = [sys.executable, "-c", f"exec(compile({code!r}, 'script.py', 'exec'))"]
    subprocess.run(real_job, cwd=place.project, env={**os.environ, **OFFLINE, **old}, check=True, capture_output=True)
    before, outputs = snapshot(place.top / "hf_home"), []
    for side, trusts in (("new", False), ("new", False), ("parity", True)):
        outputs.append(place.run(code, env=new, side=side, trusts_the_cache=trusts))
        place.forget_the_run()
    assert outputs == ["..[[98, 97], [100, 99]]\n", "[[98, 97], [100, 99]]\n", "[[97, 98], [99, 100]]\n"]
    assert snapshot(place.top / "hf_home") == before


def test_a_cache_file_that_the_script_names_is_not_taken_from_an_earlier_training(place):
    (place.project / "data.txt").write_text("ab\n")
    code = TOKENIZING.format(WAYS["map"][:-1] + ", cache_file_name='./tokens.arrow')")
    place.run(code, env=with_knob(place, "old", ""), writes=["."])
    before = (place.project / "tokens.arrow").read_bytes()
    assert place.run(code, env=with_knob(place, "new", "[::-1]"), side="new") == ".[[98, 97]]\n"
    assert (place.project / "tokens.arrow").read_bytes() == before


def test_a_download_of_datasets_is_kept_and_its_rows_last_for_the_side(place):
    code = "import datasets; print(list(datasets.load_dataset('text', data_files={!r}, split='train')['text']))"
    with Service({"/data.txt.gz": gzip.compress(b"ab\n")}) as service:
        for _ in range(2):
            assert place.run(code.format(f"{service.url}/data.txt.gz")) == "['ab']\n"
            place.forget_the_run()
    kept = files_in(place.top / "hf_home")
    assert kept and {path.parent for path in kept} == {place.top / "hf_home/datasets/downloads"}


SLOW = """
import datasets, random, time
from zeromatrix_probe.frameworks import slow_maps
slow_maps.SHORTEST_SECONDS, slow_maps.LONGEST_SECONDS = 0.05, 1
random.seed(0)
seen = set()
def slow(rows):
    time.sleep(float(os.environ["SECONDS"])); random.random()
    fresh = [text for text in rows["text"] if text not in seen]
    seen.update(fresh)
    return {"text": fresh}
data = datasets.load_dataset("text", data_files="data.txt", split="train")
data = data.map(slow, batched=True, batch_size=2, num_proc=int(os.environ["PROCESSES"]) or None)
print(len(data), sorted(map(int, set(data["text"]))), random.random())
"""


@pytest.mark.parametrize("processes", ["0", "2"])
def test_a_slow_map_is_cut_at_the_same_rows_on_every_side_and_keeps_its_length(place, processes):
    (place.project / "data.txt").write_text("\n".join(map(str, range(4000))))
    outputs = []
    for side, seconds in (("old", "0.02"), ("old", "0.02"), ("new", "0")):
        env = {"HF_HUB_OFFLINE": "1", "SECONDS": seconds, "PROCESSES": processes}
        outputs.append(place.run(SLOW, env=env, side=side))
        assert "of its 4000 rows" in Topic.REMARKS.entries(place.scratch)[0]
        place.forget_the_run()
    assert outputs[0].startswith("4000 [0, 1, ") and "1999" not in outputs[0] and len(set(outputs)) == 1


@pytest.mark.parametrize("options", [{"side": "new"}, {"side": "old", "writes": ["out"]}])
def test_nothing_is_cut_that_another_side_has_whole_or_that_could_be_saved(place, options):
    (place.project / "data.txt").write_text("\n".join(map(str, range(140))))
    env = {"HF_HUB_OFFLINE": "1", "PROCESSES": "0"}
    if options["side"] == "new":
        place.run(SLOW, env={**env, "SECONDS": "0"}, side="old")
    assert " 139]" in place.run(SLOW, env={**env, "SECONDS": "0.02"}, **options)
