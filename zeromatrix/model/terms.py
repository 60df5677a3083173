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
        suspects_old: NEW is the simpler run. So noise that only OLD has is a fault of OLD's, such as a race.
        regroups: They have each step's samples in other groups, even if on as many ranks and in as many passes.
        keeps_batch_option: NEW was given larger batches than its script knows of. What that works out from its batch
            size and its ranks, such as a learning rate, need not agree.
        summed_over: With that, its loss is a sum over the batch, and so this many times as large as it would be.
    """

    same_draws: bool = False
    rounds_otherwise: bool = False
    across_precisions: bool = False
    with_surroundings: bool = False
    suspects_old: bool = False
    regroups: bool = False
    keeps_batch_option: bool = False
    summed_over: int = 1


USUAL_TERMS = Terms()
