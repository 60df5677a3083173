"""Has `parity` judge small correct and faulty trainings, on this machine's devices and in the active environment."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from zeromatrix.actions.parity import parity
from zeromatrix.actions.sides.request import Request, present_project
from zeromatrix.axes.table import AXES
from zeromatrix.base import locks
from zeromatrix.base.errors import Exit
from zeromatrix.base.files import probe_folder
from zeromatrix.experiments.parity_answer import ParityAnswer
from zeromatrix.model.accelerators import ACCELERATORS, accelerator_here
from zeromatrix.pages.answers.parity import reason
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.stages import DDP, Stage, is_zero

SPLIT = ("--micro-batch", "{micro_batch=4}", "--accumulation", "{accumulation=2}")


class Case(NamedTuple):
    name: str
    words: tuple[str, ...] = ()
    stage: Stage = DDP
    # The check or axis that must fail; empty for a correct training.
    found_by: str = ""


CASES = (
    Case("correct, in fp32"),
    Case("correct, in bf16", ("--bf16",)),
    Case("correct, in bf16 at ZeRO-3", ("--bf16", "--zero=3"), stage=3),
    Case("a mean of means", ("--fault=mean-of-means",), found_by="accumulation"),
    Case("other dropout when recomputed", ("--fault=recomputes-otherwise",), found_by="checkpointing"),
    Case("attention to later tokens", ("--fault=sees-ahead",), found_by="attention"),
    Case("labels shifted twice", ("--fault=shifts-twice",), found_by="targets"),
    Case("no zero_grad", ("--fault=keeps-gradients",), found_by="gradients"),
)


@dataclass(frozen=True)
class Tested:
    training: str
    status: Literal["passed", "failed", "error", "skipped"]
    verdict: str
    detail: str
    # For a correct training: each check's and axis's figure, as a share of its limit.
    shares: dict[str, float]


@dataclass(frozen=True)
class SelfTest:
    accelerator: str
    packages: dict[str, str]
    trainings: list[Tested]

    @property
    def exit_code(self) -> Exit:
        statuses = {tested.status for tested in self.trainings}
        return Exit.FAILED if "failed" in statuses else Exit.UNKNOWN if "error" in statuses else Exit.PASSED


def self_test(terminal: Terminal, results: Path | None) -> SelfTest:
    """The runs are kept only where `results` names a folder for them."""
    accelerator, trainings = accelerator_here(), []
    packages: dict[str, str] = {}
    with locks.scratch_folder() as folder:
        shutil.copy(probe_folder() / "self_test/train.py", folder)
        for case in CASES:
            if is_zero(case.stage) and "deepspeed" not in packages:
                trainings.append(Tested(case.name, "skipped", "", "this environment has no DeepSpeed", {}))
                continue
            terminal.say(case.name, "bold")
            script = ["train.py", f"--device={ACCELERATORS[accelerator].for_probe().device_type}", *SPLIT, *case.words]
            ranks = 1 if case.found_by else None  # each fault shows on one, which takes fewer runs
            request = Request(folder / "matrix.yaml", results, script, stages=[case.stage], steps=4, ranks=ranks)
            axis = case.found_by if case.found_by in AXES else "accumulation"  # a check needs no axis of its own
            only = [axis] if case.found_by else []
            answer = parity(request, None, only, present_project(request), terminal, shows_sample=False)
            packages |= {name: version for name, version in answer.packages if name in ("torch", "deepspeed")}
            trainings.append(_of_a_fault(case, answer) if case.found_by else _of_a_correct_one(case, answer))
    return SelfTest(accelerator, packages, trainings)


def _of_a_fault(case: Case, answer: ParityAnswer) -> Tested:
    failed = {check.name for result in answer.results for check in result.checks if check.status == "failed"}
    failed |= {item.name for _, item in answer.axes if item.status == "failed"}
    if case.found_by in failed:
        return Tested(case.name, "passed", answer.outcome, f"found by `{case.found_by}`", {})
    status: Literal["error", "failed"] = "error" if answer.outcome == "could-not-tell" else "failed"
    return Tested(case.name, status, answer.outcome, f"not found by `{case.found_by}`: {reason(answer)}", {})


def _of_a_correct_one(case: Case, answer: ParityAnswer) -> Tested:
    shares = dict(_shares(answer))
    if answer.outcome != "go":
        return Tested(
            case.name, "failed" if answer.outcome == "no-go" else "error", answer.outcome, reason(answer), shares
        )
    nearest = sorted(shares, key=shares.__getitem__, reverse=True)[:2]
    detail = " and ".join(f"`{name}` at {shares[name]:.0%}" for name in nearest)
    return Tested(case.name, "passed", answer.outcome, f"nearest to their limits: {detail}", shares)


def _shares(answer: ParityAnswer) -> Iterator[tuple[str, float]]:
    """An axis whose runs agree within their dtype's precision needs no limit, and has no share."""
    for check in (check for result in answer.results for check in result.checks):
        if check.figure is not None and check.limit:
            yield check.name, check.figure / check.limit
    for (_, name), axis in answer.outcomes.items():
        if axis.comparison and axis.comparison.distance is not None and axis.comparison.tolerance:
            yield name, axis.comparison.distance / axis.comparison.tolerance
