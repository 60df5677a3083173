"""Did the optimizer get autograd's gradient, summed over micro-steps, averaged over ranks, unscaled and clipped?"""

from __future__ import annotations

import math
from typing import Any

import torch

from zeromatrix.protocol.checks import Outcome

from ..audit.engine_audit import AuditedStep, loss_scale
from ..audit.gradients import Gradients
from ..base.wording import some
from ..training import Training

LIMIT_16_BITS, LIMIT_32_BITS, HIGHEST_LIMIT = 0.05, 0.01, 0.3
# Rounding grows with the root of the number of terms. The limit does so from this many on.
FEW_TERMS = 8
# A tensor whose true gradient is zero holds only rounding: judge it against this share of the whole gradient.
TENSOR_FLOOR = 1e-4
SMALLEST_FP16 = 2.0**-14


def run(training: Training) -> Outcome:
    if getattr(training.audit.engine._config.zero_config, "zero_quantized_gradients", False):
        return Outcome("skipped", detail="ZeRO++ rounds the gradients to 4 bits on purpose")
    return training.over_steps("gradients", training.audit.gradients_unknown)


def judge_step(step: AuditedStep) -> Outcome | None:
    found = step.gradients
    if found is None or step.skipped or not (found.made.any() or found.used.any()):
        return None
    names, limit = [weight.name for weight in found.weights], _limit(step.engine, found)
    if not (found.made.isfinite().all() and found.used.isfinite().all()):
        whose = "the optimizer's" if found.made.isfinite().all() else "autograd's"
        bad = [name for name, row in zip(names, found.made + found.used) if not row.isfinite().all()]
        return Outcome("failed", None, limit, f"at step {step.number} {whose} gradient of {some(bad)} is not finite")

    # DeepSpeed turns Muon's gradients into updates before the optimizer gets them.
    judged = torch.tensor([not getattr(weight.parameter, "use_muon", False) for weight in found.weights], device="cpu")
    if not judged.any():
        return None
    factor, caveat = _clipping(step.engine, found, judged)
    expected = found.made * factor
    floor = max(TENSOR_FLOOR * float(expected.norm()), _underflow(step.engine, found) * factor)
    sizes = torch.maximum(expected.norm(dim=1), found.bulk * factor).clamp(min=floor or math.ulp(0))
    errors = (found.used - expected).norm(dim=1) / sizes * judged
    figure = float(errors.max())
    if figure <= limit:
        return Outcome("passed", figure, limit, caveat)
    wrong = [f"{names[at]} ({errors[at]:.2g})" for at in errors.argsort(descending=True) if errors[at] > limit]
    clipped = f", clipped to {float(found.made_norms.norm()) * factor:.3g}" if factor < 1 else ""
    return Outcome(
        "failed",
        figure if math.isfinite(figure) else None,
        limit,
        f"at step {step.number} the optimizer got a gradient of norm {found.used_norms.norm():.3g}, and autograd made "
        f"one of {found.made_norms.norm():.3g}{clipped}; off by more than {limit:.2g} are {some(wrong)}",
    )


def _clipping(engine: Any, found: Gradients, judged: torch.Tensor) -> tuple[float, str]:
    """The factor that clipping must have applied, and what that leaves unchecked."""
    most, norm = engine.gradient_clipping(), float(found.made_norms.norm())
    caveat = "" if judged.all() else "Muon's weights were not checked"
    if not most > 0:
        return 1.0, caveat
    if caveat or any(weight.is_expert for weight in found.weights):
        # DeepSpeed's norm is then not that of the whole gradient, so only one common factor can be asked for.
        made, used = found.made[judged], found.used[judged]
        common = float((made * used).sum() / made.square().sum()) if made.any() else 1.0
        return min(common, 1.0) if common > 0 else 1.0, ", and ".join(
            filter(None, [caveat, "the clipping's size was not checked"])
        )
    return min(1.0, most / (norm + 1e-6)), ""


def _limit(engine: Any, found: Gradients) -> float:
    dtypes = [engine.communication_data_type, *(weight.parameter.dtype for weight in found.weights)]
    if all(dtype.itemsize >= 4 for dtype in dtypes) and not getattr(engine, "torch_autocast_enabled", bool)():
        return LIMIT_32_BITS
    return min(HIGHEST_LIMIT, LIMIT_16_BITS * math.sqrt(max(1, found.terms / FEW_TERMS)))


def _underflow(engine: Any, found: Gradients) -> float:
    """The norm under which fp16 has too few digits left."""
    return SMALLEST_FP16 / loss_scale(engine) * math.sqrt(found.made.shape[1]) if engine.fp16_enabled() else 0.0
