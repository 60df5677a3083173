"""How strictly two runs are held together, where that is not as usual."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Terms:
    """Each default is what an axis of `parity` has.

    Attributes:
        same_draws: The two must draw the same random numbers, so they are never compared without dropout.
        rounds_otherwise: They round inside a layer in other places, which the perturbed run doesn't show. Their limits
            are wider, and the gradient's norm may differ as much as the gradient itself.
        across_precisions: They differ in their dtype on purpose. Only the first gradient is compared, as their weights
            round otherwise from then on, and the pair is not repeated in fp32 however noisy it is.
        with_surroundings: Their buffers, second models, evaluations and files are compared too.
    """

    same_draws: bool = False
    rounds_otherwise: bool = False
    across_precisions: bool = False
    with_surroundings: bool = False


USUAL_TERMS = Terms()
