"""Did the optimizer get autograd's gradient, summed over micro-steps, averaged over ranks, unscaled and clipped?"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from zeromatrix.protocol.checks import Outcome
from zeromatrix.protocol.trace import FOLD_WIDTH

from ..audit.gradients import Gradients, row_norms
from ..audit.watcher import AuditedStep
from ..base.wording import some
from ..engines.protocol import Arithmetic
from ._subject import Training

# A tensor's limit is this many times its rounding, within these bounds.
MARGIN = 5
LOWEST_LIMIT_16_BITS, LOWEST_LIMIT_32_BITS, HIGHEST_LIMIT = 0.03, 0.01, 0.3
# The typical relative error of one rounding, as a share of eps.
ONE_ROUNDING = 0.21
# The norm, its reciprocal and the factor are each rounded, by up to half of eps, and for all elements alike.
CLIPPING_ROUNDINGS = 1.5
# Equal terms all round the same way. Beyond the first few, each adds this share of eps to their sum's relative error.
DRIFT, TERMS_WITHOUT_DRIFT = 0.04, 16
# A tensor whose true gradient is zero holds only rounding: judge it against this share of the whole gradient.
TENSOR_FLOOR = 1e-4
SMALLEST_FP16 = 2.0**-14
# A script may wipe the gradients of one bad batch.
MOST_WIPES = 1
OWN_EDIT = "the script changes the gradients itself, so they were judged as its last backward pass left them"


def run(training: Training) -> Outcome:
    audit = training.audit
    if reason := audit.engine.arithmetic().why_inexact:
        return Outcome("skipped", detail=reason)
    return training.over_steps("gradients", audit.gradients_unknown)


def judge_step(step: AuditedStep) -> Outcome | None:
    found = step.gradients
    if found is None or step.skipped:
        return None
    autograd, optimizer = found.autograd_fold_norms, found.optimizer_fold_norms
    if not (autograd.any() or optimizer.any()):
        return None
    names, limits = [weight.name for weight in found.weights], _limits(step.arithmetic, found)
    if not (autograd + optimizer).isfinite().all():
        whose = "the optimizer's" if autograd.isfinite().all() else "autograd's"
        bad = [name for name, norm in zip(names, autograd + optimizer) if not norm.isfinite()]
        detail = f"at step {step.number} {whose} gradient of {some(bad)} is not finite"
        return Outcome("failed", None, float(limits.min()), detail)

    judged = torch.tensor([not weight.preconditioner for weight in found.weights], device="cpu")
    if not judged.any():
        return None
    outcome = _nearest(_judged(step, found, judged, limits, factor) for factor in step.arithmetic.gradient_factors)
    if outcome.status == "passed":
        return outcome
    if step.arithmetic.misuse:
        return replace(outcome, detail=f"{outcome.detail}; {step.arithmetic.misuse}")
    if step.edit is None:
        return outcome
    if step.edit.wipes > MOST_WIPES:
        detail = f"at step {step.number} the script wipes the gradients between its backward pass and the step"
        return replace(outcome, detail=f"{detail}, as it did before; call zero_grad after the step")
    delivered = step.edit.delivered
    return _nearest(
        _before_the_edit(step, found, delivered, limits, factor) for factor in step.arithmetic.gradient_factors
    )


def _nearest(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=lambda each: math.inf if each.figure is None else each.figure / (each.limit or 1))


def _errors(step: AuditedStep, found: Gradients, given: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """How far each weight's `given` fold lies from autograd's times its factor."""
    autograd = found.autograd_fold_norms
    floor = max(TENSOR_FLOOR * float(autograd.norm()), _underflow(step)) * float(factors.min())
    sizes = (torch.maximum(autograd, found.uncancelled_norms) * factors).clamp(min=floor or math.ulp(0))
    return row_norms(given.addcmul(found.autograd_grad, factors.float()[:, None], value=-1)) / sizes


def _outcome(found: Gradients, errors: torch.Tensor, limits: torch.Tensor, *, if_right: str, if_wrong: str) -> Outcome:
    worst_first = (errors / limits).argsort(descending=True).tolist()
    figure, limit = float(errors[worst_first[0]]), float(limits[worst_first[0]])
    if figure <= limit:
        return Outcome("passed", figure, limit, if_right)
    wrong = [f"{found.weights[at].name} ({errors[at]:.2g})" for at in worst_first if not errors[at] <= limits[at]]
    detail = f"{if_wrong}; the relative error is beyond rounding for {some(wrong)}"
    return Outcome("failed", figure if math.isfinite(figure) else None, limit, detail)


def _judged(step: AuditedStep, found: Gradients, judged: torch.Tensor, limits: torch.Tensor, scale: float) -> Outcome:
    """`scale` is what the engine is meant to multiply the mean of the replicas' gradients by."""
    clipped, caveat = _clipping(step, found, judged, scale)
    summed = f"the engine multiplies the mean of the ranks' gradients by {scale:g}" if scale != 1 else ""
    norm, least = step.autograd_norm * scale, float(clipped.min())
    after = f", clipped to {norm * least:.3g}" if least == float(clipped.max()) < 1 else ""
    return _outcome(
        found,
        _errors(step, found, found.optimizer_grad, clipped * scale) * judged,
        limits,
        if_right=", and ".join(filter(None, [summed, caveat])),
        if_wrong=f"at step {step.number} the optimizer got a gradient of norm {step.optimizer_norm:.3g}, but the "
        f"backward pass computed {norm:.3g}{after}",
    )


def _before_the_edit(
    step: AuditedStep, found: Gradients, delivered: torch.Tensor, limits: torch.Tensor, scale: float
) -> Outcome:
    return _outcome(
        found,
        _errors(step, found, delivered, torch.full_like(limits, scale)),
        limits,
        if_right=OWN_EDIT,
        if_wrong=f"at step {step.number} the last backward pass left a gradient of norm about {delivered.norm():.3g}, "
        f"but the step's passes computed {found.autograd_grad.norm() * scale:.3g}",
    )


def _clipping(step: AuditedStep, found: Gradients, judged: torch.Tensor, scale: float) -> tuple[torch.Tensor, str]:
    """The factor that clipping must have applied to each weight, and what that leaves unchecked."""
    most, given = step.arithmetic.clipping, step.arithmetic.clip_factors
    ones = torch.ones(len(found.weights), dtype=torch.float64, device="cpu")
    rule = next((weight.preconditioner for weight in found.weights if weight.preconditioner), "")
    caveat = f"{rule}'s weights were not checked" if rule else ""
    if given is not None:
        factors = ones.new_tensor([given.get(id(weight.parameter), 1.0) for weight in found.weights])
        return factors, "the norm that the script clips by was not checked"
    if not most > 0:
        return ones, caveat
    if caveat or any(weight.is_expert for weight in found.weights):
        # The engine's norm is then not that of the whole gradient, so only one common factor can be asked for.
        autograd, optimizer = found.autograd_grad[judged].double() * scale, found.optimizer_grad[judged].double()
        common = float((autograd * optimizer).sum() / autograd.square().sum()) if autograd.any() else 1.0
        caveats = filter(None, [caveat, "the clipping factor was not checked"])
        return ones * (min(common, 1.0) if common > 0 else 1.0), ", and ".join(caveats)
    return ones * min(1.0, most / (step.autograd_norm * scale + 1e-6)), ""


def _limits(arithmetic: Arithmetic, found: Gradients) -> torch.Tensor:
    """The engine adds in another order than the audit, and over ranks too. So a tensor's rounding counts as no less
    than that of adding as many unrelated terms, whose running sum has half the final square on average."""
    eps = arithmetic.eps
    typical = ONE_ROUNDING * eps * math.sqrt((found.micro_steps + found.replicas) / 2)
    typical = max(typical, CLIPPING_ROUNDINGS * arithmetic.clipping_eps)
    lowest = LOWEST_LIMIT_32_BITS if eps <= torch.finfo(torch.float32).eps else LOWEST_LIMIT_16_BITS
    rounding = torch.maximum(found.rounding, _drift(eps, found)).clamp(min=typical)
    return (MARGIN * rounding).clamp(lowest, HIGHEST_LIMIT)


def _drift(eps: float, found: Gradients) -> torch.Tensor:
    """From ZeRO-2 on, the terms are means over the ranks, and so are more alike than those that the audit adds."""
    terms = max(found.micro_steps * found.replicas, 1)
    shared = (found.autograd_fold_norms / found.uncancelled_norms).nan_to_num(0).square().div(terms).clamp(max=1)
    alike = shared / (shared + (1 - shared) / found.replicas)
    drifting = max(0, found.micro_steps - TERMS_WITHOUT_DRIFT) if found.replicas > 1 else 0
    return DRIFT * eps * drifting * alike.square()


def _underflow(step: AuditedStep) -> float:
    """The norm under which fp16 has too few digits left."""
    in_fp16 = step.engine.dtype == torch.float16
    return SMALLEST_FP16 / step.arithmetic.loss_scale * math.sqrt(FOLD_WIDTH) if in_fp16 else 0.0
