"""torch's random functions, with the same values in each row whatever the batch's size and padding."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch.utils._device import _device_constructors

from ..base.patching import wrap
from ..trace import randomness

# It gets what torch's own function drew, uniform numbers of that shape, and the call's arguments.
Rule = Callable[..., Any]
PRIME = (1 << 31) - 1


def uniform(shape: torch.Size, seed: int) -> torch.Tensor:
    """A hash of each place in a row, so that more padding leaves the earlier places as they were."""
    numbers = torch.tensor(seed % PRIME, device="cpu")
    for size in (1, *shape[1:]):
        numbers = (numbers[..., None] + 7919 * torch.arange(1, size + 1, device="cpu")) % PRIME
        for _ in range(3):
            numbers = ((numbers * numbers % PRIME) * 48271 + numbers + 12345) % PRIME
    return ((numbers.double() + 0.5) / PRIME).expand(shape if shape else (1,)).reshape(shape)


def _host(value: Any) -> Any:
    return value.detach().cpu().double() if isinstance(value, torch.Tensor) else value


def _between(numbers: torch.Tensor, tensor: Any, low: float = 0.0, to: float = 1.0, **named: Any) -> torch.Tensor:
    low, high = named.get("from", low), to
    return low + (high - low) * numbers


def _normal(numbers: torch.Tensor, mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> torch.Tensor:
    return _host(mean) + _host(std) * torch.special.ndtri(numbers)


def _whole(numbers: torch.Tensor, *args: Any, **named: Any) -> torch.Tensor:
    bounds = [value for value in args if isinstance(value, int) or (torch.is_tensor(value) and not value.dim())]
    bounds += [named[name] for name in ("low", "high") if name in named]
    low, high = map(int, [0, *bounds][-2:])
    return (low + (high - low) * numbers).floor()


def _bernoulli(numbers: torch.Tensor, input: Any, p: Any = None, **_: Any) -> torch.Tensor:
    return numbers < _host(input if p is None else p)


RULES: dict[tuple[Any, str], Rule] = {
    **{(torch, name): lambda numbers, *_, **__: numbers for name in ("rand", "rand_like")},
    **{(torch, name): lambda numbers, *_, **__: _normal(numbers) for name in ("randn", "randn_like")},
    **{(torch, name): _whole for name in ("randint", "randint_like")},
    **{(owner, "bernoulli"): _bernoulli for owner in (torch, torch.Tensor)},
    (torch, "normal"): _normal,
    # Mixup then mixes a sample with itself.
    (torch, "randperm"): lambda numbers, *_, **__: torch.arange(len(numbers), device="cpu"),
    (torch.Tensor, "uniform_"): _between,
    (torch.Tensor, "normal_"): lambda numbers, tensor, *args, **named: _normal(numbers, *args, **named),
    (torch.Tensor, "bernoulli_"): lambda numbers, tensor, p=0.5, **_: numbers < _host(p),
    (torch.Tensor, "exponential_"): lambda numbers, tensor, lambd=1.0, **_: -numbers.log() / lambd,
}


def replace_draws(seed_of_call: Callable[[], int | None]) -> None:
    def drawing(rule: Rule, draw: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (seed := seed_of_call()) is None:
            return draw(*args, **kwargs)
        with randomness.kept():
            drawn = draw(*args, **kwargs)
        if not drawn.is_meta:
            drawn.data.copy_(rule(uniform(drawn.shape, seed), *args, **kwargs).to(drawn.dtype))
        return drawn

    def sampling(draw: Any, /, input: torch.Tensor, num_samples: int, *args: Any, **kwargs: Any) -> Any:
        """Rows with the same chances are one prompt's group, and must not all get the same answer."""
        if (seed := seed_of_call()) is None or num_samples > 1 or input.dim() != 2:
            return draw(input, num_samples, *args, **kwargs)
        chances = _host(input)
        groups = chances.unique(dim=0, return_inverse=True)[1]
        places = (groups[:, None] == groups).tril(-1).sum(1)
        numbers = uniform(torch.Size([1, len(chances)]), seed)[0, places]
        sums = chances.cumsum(1)
        return torch.searchsorted(sums, numbers[:, None] * sums[:, -1:]).to(input.device)

    _device_constructors()  # it keeps the functions that get the default device, and must find torch's own
    for (owner, name), rule in RULES.items():
        wrap(owner, name, functools.partial(drawing, rule))
    for owner in (torch, torch.Tensor):
        wrap(owner, "multinomial", sampling)
