"""`faults`, the catalogue behind it, and what `doctor` and `upgrade` take from it."""

import json
import subprocess
import sys

import pytest
import yaml
from packaging.version import Version

from releases import entries
from tests.support.manual import is_quoted_from, quoted_output
from tests.support.workspace import ROOT, commit, git
from zeromatrix.faults import catalogue, matching, versions, wording
from zeromatrix.faults.training import TrainingTraits
from zeromatrix.model.features import axes, holds
from zeromatrix.model.records import Item
from zeromatrix.protocol.features import features_in

KNOWN = catalogue.shipped()
LOOP = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 4,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2},
}
SCATTERED = {**LOOP, "zero_optimization": {"stage": 2, "contiguous_gradients": False}}
LOST = "stage=2 accumulation=3"


def zero(stage, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


def look_up(config, **installed):
    return matching.report(KNOWN, versions.installed(KNOWN, installed), TrainingTraits.of_config(config))


def applies(answer):
    return {each["cause"]: each["applies"] for each in answer["faults"]}


def faults(work, side, config=LOOP, expect=0):
    work.write("ds.json", config if isinstance(config, str) else json.dumps(config))
    return work.run("faults", side, "ds.json", "--json", expect=expect).json


def test_it_names_the_lost_accumulation_and_a_release_that_fixes_it_and_installs_nothing(work, index):
    work.write("requirements.txt", "torch==2.8.0\ndeepspeed==0.18.2")
    first = faults(work, "requirements.txt", expect=1)["faults"][0]
    assert (first["cause"], first["applies"], first["fixed_in"]) == (LOST, "yes", "0.18.3")
    assert first["releases"] == ["0.17.6", "0.18.0", "0.18.1", "0.18.2"]
    said = work.run("faults", "requirements.txt", "ds.json", expect=1).out
    assert "zero_optimization.stage: 2, gradient_accumulation_steps: 4" in said and first["effect"] in said
    assert "DeepSpeed 0.18.3 is the nearest release without it, but it may bring" in said
    assert "accumulation=3" not in said and "bypass" not in said
    assert "yes" not in applies(faults(work, "deepspeed==0.20.3")).values()
    assert index.requests == [] and not work.results.exists()


@pytest.mark.parametrize(
    ("release", "config", "cause", "answer"),
    [
        ("0.18.2", {**LOOP, "gradient_accumulation_steps": 1}, LOST, None),
        ("0.18.2", {**LOOP, "gradient_accumulation_steps": "4"}, LOST, "yes"),
        ("0.18.2", {**LOOP, "gradient_accumulation_steps": "auto"}, LOST, "maybe"),
        ("0.18.2", {**LOOP, "gradient_accumulation_steps": "${STEPS}"}, LOST, "maybe"),
        ("0.18.2", {**LOOP, **zero(3)}, LOST, None),
        ("0.18.2", {**LOOP, **zero("auto")}, LOST, "maybe"),
        ("0.18.2", {**LOOP, **zero("2")}, LOST, "yes"),
        ("0.18.2", {**zero(2), "train_micro_batch_size_per_gpu": 8}, LOST, None),
        ("0.18.2", {**zero(2), "train_micro_batch_size_per_gpu": "auto"}, LOST, "maybe"),
        ("0.18.2", {**zero(2), "train_micro_batch_size_per_gpu": 8, "train_batch_size": 64}, LOST, "maybe"),
        ("0.18.2", {**zero(2), "train_micro_batch_size_per_gpu": 8, "train_batch_size": 8}, LOST, None),
        ("0.18.9", {**LOOP, **zero(2, offload_optimizer={"device": "cpu"})}, f"{LOST} offload=optimizer", "yes"),
        ("0.18.9", {**LOOP, **zero(2, cpu_offload=True)}, f"{LOST} offload=optimizer", "yes"),
        ("0.18.9", {**LOOP, **zero(2, offload_optimizer={"device": "nvme"})}, f"{LOST} offload=optimizer", "maybe"),
        ("0.18.9", {**LOOP, **zero(2, offload_optimizer={"device": "none"})}, f"{LOST} offload=optimizer", None),
        ("0.18.3", LOOP, "accumulation=3 driver=trainer", "maybe"),
        ("0.20.4", {"fp16": {"enabled": True}}, "stage=0 dtype=fp16", "yes"),
        ("0.20.4", {"fp16": {"enabled": "auto"}}, "stage=0 dtype=fp16", "maybe"),
        ("0.20.4", {"train_batch_size": "auto"}, "stage=0 dtype=fp16", "maybe"),
        ("0.20.4", {"train_batch_size": "auto", "bf16": {"enabled": True}}, "stage=0 dtype=fp16", None),
        ("0.20.4", {"train_batch_size": 8}, "stage=0 dtype=fp16", None),
        ("0.17.1", {"scheduler": {"type": "WarmupLR"}}, "scheduler=warmuplr", "yes"),
        ("0.17.1", {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1}}}, "scheduler=warmuplr", None),
        ("0.17.1", {"scheduler": {"type": "OneCycle"}}, "scheduler=warmuplr", None),
        ("0.20.4", {**LOOP, **zero(0), "optimizer": {"type": "Adam"}}, "stage=0 dtype=bf16 optimizer=adamw", "yes"),
        ("0.20.4", {**LOOP, **zero(0), "optimizer": {"type": "Lion"}}, "stage=0 dtype=bf16 optimizer=adamw", "maybe"),
        ("0.20.4", {**LOOP, **zero(0), "optimizer": {"type": "SGD"}}, "stage=0 dtype=bf16 optimizer=adamw", None),
        ("0.19.7", SCATTERED, "contiguous_gradients=off", "maybe"),
        ("0.19.7", {**SCATTERED, "train_batch_size": 64}, "contiguous_gradients=off", "yes"),
        ("0.19.7", {**SCATTERED, "train_batch_size": 32}, "contiguous_gradients=off", None),
        # A crash on the CPU ends this case on 0.18.8, and must not hide it.
        ("0.18.8", {**SCATTERED, "train_batch_size": 64}, "contiguous_gradients=off", "yes"),
    ],
)
def test_a_fault_is_certain_only_where_the_config_shows_all_that_it_takes(release, config, cause, answer):
    assert applies(wording.report_json(look_up(config, deepspeed=release))).get(cause) == answer


@pytest.mark.parametrize(
    ("lines", "answer", "code"),
    [
        ("DeepSpeed[autotuning] == 0.18.2  # pinned", "yes", 1),
        ("deepspeed==0.18", "yes", 1),
        ("deepspeed==0.18.2+hpu.synapse", "yes", 1),
        ("deepspeed==0.18.1.post1", "yes", 1),
        ("https://example.invalid/deepspeed-0.18.2-py3-none-any.whl", "yes", 1),
        ("deepspeed>=0.17,<0.18.3", "yes", 1),
        ("deepspeed\n-c constraints.txt", "yes", 1),
        ("trl\n-c constraints.txt", "yes", 1),
        ("deepspeed==0.18.2; sys_platform == 'linux'\ndeepspeed==0.20.3; sys_platform == 'darwin'", "yes", 1),
        ("deepspeed==0.18.2; python_version < '3.10'\ndeepspeed==0.20.3; python_version >= '3.10'", "maybe", 3),
        ("deepspeed==0.18.3+1a2b3c4", "maybe", 3),
        ("deepspeed>=0.17", "maybe", 3),
        ("deepspeed", "maybe", 3),
        ("deepspeed @ git+https://example.invalid/HabanaAI/DeepSpeed.git@1.21.0", "maybe", 3),
        ("deepspeed==0.20.3+vendor", None, 3),
        ("deepspeed==0.15.4", None, 3),
        ("deepspeed==99", None, 3),
        ("deepspeed>99", None, 3),
        ("torch==2.8.0", None, 3),
        ("deepspeed==0.17.5", None, 0),
    ],
)
def test_only_a_measured_release_is_ever_called_clean(work, lines, answer, code):
    work.write("constraints.txt", "deepspeed==0.18.2")
    work.write("requirements.txt", lines)
    found = faults(work, "requirements.txt", expect=code)
    assert applies(found).get(LOST) == answer and found["in_catalogue"] >= (code == 0)


def test_a_release_beyond_the_catalogue_gets_the_newest_ones_faults_as_maybe(work):
    found = faults(work, "99.1", {"fp16": {"enabled": True}}, expect=3)
    assert applies(found)["stage=0 dtype=fp16"] == "maybe" and "not in the catalogue" in found["notes"][0]


def test_every_kind_of_side(work):
    work.write("requirements.txt", "deepspeed==0.18.2")
    git(work.folder, "init", "-b", "main")
    commit(work.folder)
    work.write("requirements.txt", "deepspeed==0.20.3")
    work.write("pyproject.toml", '[project]\nname = "mine"\nversion = "1"\ndependencies = ["deepspeed==0.18.2"]')
    wheel = 'url = "https://example.invalid/deepspeed-0.18.2-py3-none-any.whl"\nhashes = {sha256 = "%s"}' % ("0" * 64)
    lock = 'lock-version = "1.0"\ncreated-by = "x"\n[[packages]]\nname = "deepspeed"\nversion = "0.18.2"\n'
    work.write("pylock.toml", f"{lock}[[packages.wheels]]\n{wheel}")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", work.folder / ".venv"], check=True)
    site = next(work.folder.glob(".venv/lib/*/site-packages"))
    work.write(site / "deepspeed-0.18.2.dist-info/METADATA", "Name: deepspeed\nVersion: 0.18.2")
    work.matrix({"prod": ["deepspeed==0.18.2"]})
    typed = ("0.18.2", "torch==2.8.0 deepspeed==0.18.2", "requirements.txt deepspeed==0.18.2", ".venv deepspeed>=0.18")
    for side in ("main:requirements.txt", "pyproject.toml", "pylock.toml", ".venv", "prod", *typed):
        assert applies(faults(work, side, expect=1))[LOST] == "yes", side
    assert LOST not in applies(faults(work, ".venv deepspeed==0.20.3"))


def test_configs_as_people_save_them(work):
    saved = '\ufeff{\r\n// ours\r\n"gradient_accumulation_steps": 4.0,\r\n"zero_optimization": {"stage": 2,},\r\n}'
    assert faults(work, "0.18.2", saved, expect=1)["faults"][0]["settings"][1] == "gradient_accumulation_steps: 4"
    section = {"zero_stage": 2, "gradient_accumulation_steps": 4}
    work.write("accelerate.yaml", yaml.safe_dump({"distributed_type": "DEEPSPEED", "deepspeed_config": section}))
    work.run("faults", "0.18.2", "accelerate.yaml", expect=1)


def test_without_a_config_every_fault_of_the_release_is_maybe(work):
    found = work.run("faults", "0.18.2", "--json").json
    own = [each for each in KNOWN.faults if each.package == "deepspeed" and Version("0.18.2") in each.releases]
    assert {each.entry.cause for each in own} <= applies(found).keys() and set(applies(found).values()) == {"maybe"}
    assert "Name your DeepSpeed config" in found["notes"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ds.json"], "name the releases before the config"),
        (["0.18.2", "missing.json"], "missing.json: no such file"),
        (["0.18.2", "model.json"], "model.json is no DeepSpeed config"),
        (["0.18.2", "broken.json"], "not valid JSON"),
        (["deepspeed=0.18.2"], "did you mean 'deepspeed==0.18.2'"),
        (["missing.txt deepspeed==0.20.3"], "'missing.txt' is no stack, no file"),
    ],
)
def test_bad_usage_names_the_cause(work, words, message):
    work.write("model.json", '{"hidden_size": 64}')
    work.write("broken.json", '{"zero_optimization": {')
    assert message in work.run("faults", *words, expect=2).err


@pytest.mark.parametrize(
    ("release", "depends"), [("4.45.2", False), ("4.46.0", True), ("4.40.0", True), ("4.49.0", None), ("5.0.0", None)]
)
def test_a_frameworks_fault_is_ruled_out_only_from_a_release_that_was_tried(release, depends):
    hits = {hit.fault.entry.cause: hit for hit in look_up(LOOP, deepspeed="0.20.3", transformers=release).hits}
    assert ("token-mean" in hits and "your release has it too" in hits["token-mean"].depends_on) == bool(depends)
    assert ("token-mean" in hits) == (depends is not None)


def test_a_frameworks_fault_that_needs_deepspeed_is_no_hit_under_ddp():
    held = versions.installed(KNOWN, {"lightning": "2.6.6"})
    under_zero, under_ddp = (
        {hit.fault.entry.cause for hit in matching.report(KNOWN, held, training).hits}
        for training in (TrainingTraits.of_config(LOOP), TrainingTraits.without_deepspeed())
    )
    assert under_zero - under_ddp == {"lightning-accumulation"} and "lightning-resume" in under_ddp


def test_a_release_on_which_a_smaller_fault_hides_one_does_not_fix_it():
    config = {**LOOP, **zero(2, offload_optimizer={"device": "cpu"})}
    old, hidden = (look_up(config, deepspeed=release) for release in ("0.17.5", "0.18.0"))
    assert [str(hit.fixed_in) for hit in old.certain] == [str(old.ways_out()[0].release)] == ["0.19.0"]
    assert [(each.change, each.hit.fault.entry.cause) for each in matching.changes(old, hidden)] == [("brings", LOST)]


def test_where_no_later_release_helps_it_names_an_earlier_one():
    report = look_up({**LOOP, **zero(0), "optimizer": {"type": "AdamW"}}, deepspeed="0.20.4")
    assert wording.advice(report)[0].startswith("No ") and report.certain[0].fixed_in is None


def test_a_runs_own_settings_decide_what_an_upgrade_fixes():
    settings = {"zero_optimization.stage": "2", "gradient_accumulation_steps": "4", "the optimizer": '"AdamW"'}
    training = TrainingTraits.of_run({**settings, "the scheduler": "null", "cut": '"a long te...'}, 2)
    old, new = (
        matching.report(KNOWN, versions.installed(KNOWN, {"deepspeed": each}), training)
        for each in ("0.18.2", "0.20.3")
    )
    changes = list(matching.changes(old, new))
    assert wording.change_lines(changes)[0].startswith("NEW fixes one in DeepSpeed (zero_optimization.stage: 2")
    assert not [each for each in changes if "adagrad" in each.hit.fault.entry.cause]
    assert next(matching.changes(new, old))[0] == "brings" and not list(matching.changes(old, old))


def test_an_upgrade_names_the_fault_that_new_brings_even_where_new_does_not_train(work, index):
    index.add("setuptools", "80.0")
    for release in ("0.17.5", "0.18.2"):
        index.add("deepspeed", release)
    work.write("ds.json", json.dumps(LOOP))
    stacks = {"old": ["deepspeed==0.17.5"], "new": ["deepspeed==0.18.2"]}
    work.matrix(stacks, workloads={"mlp": {"ds_config": "ds.json"}}, ranks=1)
    done = work.run("upgrade", "old", "new", "--json", "--no-search", expect=1)
    first = done.json["known_faults"][0]
    assert (first["change"], first["applies"], first["cause"]) == ("brings", "yes", LOST)
    for text in (done.err, *((work.results / name).read_text() for name in ("upgrade.md", "upgrade.html"))):
        assert "Gradient accumulation is lost" in text


def test_doctor_shows_each_stacks_faults_and_its_exit_code_stays_about_the_machine(work):
    work.write("ds.json", json.dumps(LOOP))
    stacks = {
        name: [f"deepspeed=={release}"] for name, release in (("bad", "0.18.2"), ("good", "0.20.3"), ("old", "0.9"))
    }
    stacks["no-python"] = {"install": ["deepspeed==0.20.3"], "python": "3.99"}
    work.matrix(stacks, workloads={"mlp": {"ds_config": "ds.json"}}, stages=[2, 3])
    found = [each for each in work.run("doctor", "--json").json if each["subject"].endswith("known faults")]
    first = {each["subject"].split(",")[0]: each for each in reversed(found)}
    assert [first[f"cpu/{name}"]["status"] for name in ("bad", "good", "old")] == ["warning", "ok", "skipped"]
    assert "gradient_accumulation_steps: 4" in first["cpu/bad"]["text"] and "0.18.3" in first["cpu/bad"]["text"]
    work.run("doctor", "cpu-zero2(no-python)", expect=3)


def test_the_manuals_example_is_what_the_command_prints(work):
    work.write("ds.json", json.dumps(LOOP))
    ((command, lines),) = quoted_output(ROOT / "docs/faults.md").items()
    assert is_quoted_from(lines, work.run(*command.split()[1:], expect=1).out)


def test_every_entry_has_a_sentence_and_every_feature_has_words():
    for fault in KNOWN.faults:
        effect = fault.entry.effect
        assert effect.endswith(".") and not effect.startswith(entries.UNWORDED) and fault.releases, fault.entry.cause
    for axis, (_, *values) in axes().items():
        assert axis == "stage" or all(TrainingTraits().has(axis, value, catalogue.ZERO_STAGES) for value in values)
    assert len({(each.entry.cause, each.entry.crash) for each in KNOWN.faults}) == len(KNOWN.faults)


def test_the_catalogue_has_the_known_failures_of_the_shipped_stack():
    stack = yaml.safe_load((ROOT / "matrix.yaml").read_text())["accelerators"]["cpu"]["stacks"]["torch2.13"]
    release = Version(next(each for each in stack["install"] if "deepspeed" in each).split("==")[1])
    listed = [each["cause"] for each in stack["known_failures"] if "cause" in each]
    for cause in (cause for each in listed for cause in ([each] if isinstance(each, str) else each)):
        stage = int(features_in(cause)["stage"])
        own = [each for each in KNOWN.faults if isinstance(each.entry, catalogue.SuiteEntry)]
        assert any(holds(cause, each.entry.cause) and each.on(release, stage) for each in own), cause


def test_a_new_release_extends_the_entries_and_keeps_their_words(tmp_path):
    def failed(name, error="the update is off"):
        return Item(workload="features", name=name, status="failed", error=error)

    items = [failed(LOST), failed(f"{LOST} offload=optimizer"), failed(f"{LOST} model=tied", "KeyError: 0")]
    suite = entries.updated(KNOWN, KNOWN.suite.cases, {"99.0": items})
    (tmp_path / catalogue.SUITE_FILE).write_text(entries.as_yaml(suite))
    (tmp_path / catalogue.REPORTED_FILE).write_text("faults: []")
    there = [each.entry for each in catalogue.read(tmp_path).faults if Version("99.0") in each.releases]
    assert [(each.cause, each.crash) for each in there] == [(LOST, False), (f"{LOST} model=tied", True)]
    assert there[0].seen == {"0.17.6 to 0.18.2": [2], "99.0": [2]}
    assert [each.effect.startswith(entries.UNWORDED) for each in there] == [False, True]
    unchanged = entries.as_yaml(entries.updated(KNOWN, KNOWN.suite.cases, {}))
    assert yaml.safe_load(unchanged) == yaml.safe_load((catalogue.DATA / catalogue.SUITE_FILE).read_text())
