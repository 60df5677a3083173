"""Correct loops are go without placeholders, and the faulty ones that look like them are not."""

import re

import pytest

from tests.real.test_adaptations import QUICK, TRL, adapted, failed, parity
from tests.support.marks import full
from tests.support.parity import axes_of, statuses
from tests.support.scripts import NO_SLOW_CHECKS, STACKS, checks, scripts, two_sides
from tests.support.workspace import ROOT

pytestmark = pytest.mark.real
HABITS = re.findall(r'^def (\w+)\(\):\n    """', (ROOT / "tests/scripts/habits.py").read_text(), re.MULTILINE)
QUICK_HABITS = ("scales_gradients_by_tokens", "draws_its_own_batches", "augments_in_workers")
# In these, the other samples of a micro-batch are the negatives.
WARNED = ("momentum_encoder", "two_views_as_negatives")


@pytest.mark.parametrize("habit", [habit if habit in QUICK_HABITS else full(habit) for habit in HABITS])
def test_a_habit_of_a_well_known_repository_is_go(real, habit):
    answer = parity(real, f"habits.py {habit}", "--ranks=2")
    assert statuses(answer)["ranks"] == ("warning" if habit in WARNED else "passed")
    assert habit not in WARNED or "in-batch negatives" in axes_of(answer)["ranks"]["detail"]


@pytest.mark.parametrize(
    ("loop", "axes"),
    [
        ("finds_its_rate", {}),
        ("compiles_in_one_graph", {"compile": "passed"}),
        full("averages_inside_its_model", {"accumulation": "passed"}),
        full("counts_its_operations", {"accumulation": "passed"}),
        full("spectral_norm", {"accumulation": "warning"}),
        full("deep_with_batch_norm", {"accumulation": "warning"}),
    ],
)
def test_a_loop_that_only_looks_faulty_is_go(real, loop, axes):
    assert statuses(parity(real, f"odd_habits.py {loop}", "--ranks=1")) == axes


@pytest.mark.parametrize(
    ("loop", "check", "words"),
    [
        ("wipes_before_the_step", "gradients", "wipes the gradients"),
        ("never_zeroes_and_clips", "gradients", "the last backward pass left"),
        ("clips_scaled_gradients", "gradients", "before `scaler.unscale_`"),
        ("scales_otherwise_on_each_rank", "replicas", "different weights"),
        ("keeps_outputs_for_ever", "leak", "grows"),
    ],
)
def test_no_edit_of_the_scripts_own_excuses_a_fault(real, loop, check, words):
    scripts(real, {"it": {"script": f"odd_habits.py {loop}"}}, ranks=2 if check == "replicas" else 1, **QUICK)
    real.run("run", expect=1)
    (row,) = [row for row in real.csv("checks.csv") if row["status"] == "failed"]
    assert row["check"] == check and words in row["detail"]


def test_a_race_does_not_widen_its_own_limit(real):
    answer = parity(real, "odd_habits.py races_on_several_ranks", "--ranks=2", "--only=ranks", expect=1)
    assert statuses(answer) == {"ranks": "failed"}


@pytest.mark.parametrize("loop", ["averages_means", "never_divides", full("averages_means_without_a_loader")])
def test_a_wrong_normalization_is_found_without_placeholders(real, loop):
    assert statuses(parity(real, f"odd_habits.py {loop}", "--ranks=1", expect=1)) == {"accumulation": "failed"}


@pytest.mark.full
@pytest.mark.parametrize("loop", ["averages_means", "averages_means_without_a_loader"])
def test_a_mean_of_the_ranks_means_is_found_without_placeholders(real, loop):
    assert statuses(parity(real, f"odd_habits.py {loop}", "--ranks=2", "--only=ranks", expect=1)) == {"ranks": "failed"}


@pytest.mark.full
def test_another_rate_of_an_average_inside_the_model_is_no_go(real):
    scripts(real, {"it": {"script": "odd_habits.py averages_inside_its_model"}}, ranks=1, **QUICK)
    old = ["odd_habits.py", "averages_inside_its_model"]
    answer = real.run("upgrade", "torch2.13", "--json", "--new-command", " ".join([*old, "0.2"]), "--", *old, expect=1)
    assert answer.json["findings"][0]["first_difference"]["kind"] == "state"


@pytest.mark.full
@pytest.mark.parametrize("optimizer", ["", "8-bit"])
def test_quantized_weights_and_states_are_followed(real, optimizer):
    install = [*STACKS["torch2.13"], "bitsandbytes", "torchao"]
    answer = parity(real, f"odd_habits.py quantized {optimizer}", "--ranks=1", install=install)
    assert {check["check"]: check["status"] for check in answer["checks"]}["gradients"] == "passed"


@pytest.mark.full
@pytest.mark.parametrize(("vocabulary", "status"), [(64, "passed"), (65, "failed")])
def test_a_weight_that_is_tied_across_two_groups_is_one(real, vocabulary, status):
    script = f"odd_habits.py ties_across_groups {vocabulary}"
    answer = parity(real, script, "--only=ranks", "--ranks=2", expect=int(status == "failed"), stages=["fsdp2"])
    assert (failed(answer), statuses(answer)) == ([], {"ranks": status})


@pytest.mark.full
def test_a_script_may_have_fsdp2_add_the_ranks_up(real):
    answer = parity(real, "odd_habits.py divides_by_all_ranks_samples", "--ranks=2", stages=["fsdp2"])
    assert statuses(answer) == {"stage": "passed", "ranks": "passed"}


@pytest.mark.full
def test_gloos_doubled_gradient_is_named_and_not_held_against_a_job_for_gpus(real):
    script, options = "odd_habits.py ties_across_groups 64", ["parity", "--json", "--only=ranks", "--ranks=2"]
    answer = parity(real, script, *options[2:], expect=1, install=STACKS["torch2.8"], stages=["fsdp2"])
    assert failed(answer) == ["gradients"] and "doesn't use gloo" in answer["reason"]
    either = '"nccl" if torch.cuda.is_available() else "gloo"'
    real.write("habits.py", (real.folder / "habits.py").read_text().replace('"gloo"', either))
    assert adapted(real.run(*options).json) == ["gloo"]


EVERY_ENGINE = [(engine, how) for engine in ("ddp", "fsdp2", "0", "1", "2", "3") for how in ("model", "loss")]


@pytest.mark.parametrize(
    ("engine", "compiled"),
    [("none", "whole"), *(case if case == ("3", "loss") else full(*case) for case in EVERY_ENGINE)],
)
def test_a_script_has_the_same_graph_breaks_with_and_without_the_probe(real, engine, compiled):
    stage = int(engine) if engine.isdigit() else engine.replace("none", "ddp")
    workload = {"script": f"breaking.py {engine} {compiled}"}
    scripts(real, {"it": workload}, **{**QUICK, "stages": [stage], "ranks": 1, "steps": 5})
    real.run("run")
    session = f"cpu-{f'zero{stage}' if engine.isdigit() else stage}(torch2.13)"
    bare = real.run("shell", session, "--", "python", "breaking.py", engine, compiled).out
    log = (real.runs()[0] / "log.txt").read_text()
    (counts,) = re.findall(r"COUNTS (\d+) (\d+)", bare)
    assert re.findall(r"COUNTS (\d+) (\d+)", log) == [counts]
    assert real.row(workload="it")["dynamo_breaks"] == counts[0]


@pytest.mark.full
@pytest.mark.parametrize("stage", ["ddp", "fsdp2", 0, 3])
def test_a_step_that_is_compiled_whole_is_audited_and_has_no_break_in_the_probe(real, stage):
    scripts(real, {"it": {"script": f"breaking.py {stage} step"}}, **{**QUICK, "stages": [stage], "ranks": 1})
    real.run("run")
    assert checks(real, workload="it")["gradients"]["status"] == "passed"
    files = {line["file"] for line in real.csv("breaks.csv")}
    assert "breaking.py" in files and not [file for file in files if (ROOT / "probe" / file).is_file()]


def test_a_model_of_only_torchs_modules_counts_as_compiled(real):
    scripts(real, {"it": {"script": "habits.py mixup", "backend": "eager"}}, ranks=1, **QUICK)
    real.run("run")
    assert "othing was compiled" not in real.row(workload="it")["note"]


def with_trl(real, script, stacks=(), **top):
    two_sides(real, {"it": {"script": script}}, {"one": TRL, **dict(stacks)}, **{**QUICK, "ranks": 1, **top})
    real.run("shell", "cpu-ddp(one)", "--", "python", "tiny_chat.py")


@pytest.mark.full
@pytest.mark.parametrize(("dropout", "status"), [(0, "passed"), (0.3, "warning")])
def test_grpo_is_judged_with_its_tokens_replayed(real, dropout, status):
    with_trl(real, f"rewarded.py dropout={dropout}")
    answer = real.run("parity", "--json", "--only=accumulation", "--only=precision").json
    assert {check["check"]: check["status"] for check in answer["checks"]}["generation"] == status
    assert adapted(answer) == ["rewards"]


@pytest.mark.full
def test_an_upgrade_of_grpo_gets_olds_tokens_unless_it_samples_otherwise(real):
    with_trl(real, "rewarded.py", {"two": ["torch==2.8.0", *TRL[1:]]})
    real.run("upgrade", "one", "two")
    hotter = ["--new-command", "rewarded.py temperature=1.0", "--no-search", "--", "rewarded.py"]
    assert real.run("upgrade", "one", "--json", *hotter, expect=1).json["verdict"] == "no-go"


@pytest.mark.full
@pytest.mark.parametrize("kernel", ["sdpa", "flash_attention_2"])
def test_packed_rows_are_compared_by_their_samples(real, kernel):
    command = "-m trl.scripts.sft --model_name_or_path model --dataset_name chats --output_dir out --report_to none"
    split = "--per_device_train_batch_size 2 --gradient_accumulation_steps 2"
    with_trl(real, f"{command} {split} --packing --max_length 96 --attn_implementation {kernel}", checks=NO_SLOW_CHECKS)
    answer = real.run("parity", "--json", "--only=accumulation", "--only=reload").json
    assert statuses(answer) == {"accumulation": "passed", "reload": "passed"}
