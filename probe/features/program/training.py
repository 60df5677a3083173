"""The training under DeepSpeed."""

from __future__ import annotations

import copy
from typing import Any

import deepspeed
import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

from ..recipe import Recipe
from .model import Net, adapt, loss_of, parameter_groups, parameters_of, start_value


def keep_gathers_in_order() -> None:
    """Many releases wait only for the last of several gathers. A device keeps their order, and gloo doesn't."""
    backend = deepspeed.comm.comm.cdb
    if torch.distributed.get_backend() == "gloo" and "all_gather_into_tensor" not in vars(backend):
        gather = backend.all_gather_into_tensor

        def in_order(*args: Any, **kwargs: Any) -> Any:
            handle = gather(*args, **kwargs)
            if handle is not None:
                handle.wait()
            return handle

        backend.all_gather_into_tensor = in_order


class OnlyStage(torch.nn.Module):
    """All of a pipeline: it gives the loss of the micro-step whose number it gets."""

    def __init__(self, recipe: Recipe, net: Net) -> None:
        super().__init__()
        self.recipe, self.net = recipe, net

    def forward(self, number: torch.Tensor) -> torch.Tensor:
        return loss_of(self.recipe, self.net, self.net, int(number), torch.distributed.get_rank())


def start_engine(recipe: Recipe, seed: int = 0) -> Any:
    if recipe.stage == 3 and recipe.ranks > 1:
        keep_gathers_in_order()
    config = copy.deepcopy(recipe.config)
    if recipe.zero_init:
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = Net(recipe, plain=False)
    else:
        model = Net(recipe, plain=False)
    if recipe.model in ("frozen", "adapters"):
        adapt(recipe, model)
    parameters = parameters_of(recipe, model)
    for name, parameter in parameters.items():
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.data.copy_(start_value(name, parameter.shape, seed))
    if recipe.rule == "Adagrad" and not recipe.zero_init:
        # It makes its state at once, where the weights then are.
        model.to(deepspeed.get_accelerator().current_device_name())
    groups = parameter_groups(recipe, model, parameters)
    if recipe.model == "moe":
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    if recipe.named:
        given = {"model_parameters": groups if recipe.groups or recipe.model == "moe" else groups[0]["params"]}
    elif recipe.optimizer == recipe.rule:
        given = {"optimizer": getattr(torch.optim, recipe.rule)(groups, **recipe.options)}
    else:
        family = getattr(deepspeed.ops, recipe.rule.lower().rstrip("w"))
        given = {"optimizer": getattr(family, recipe.optimizer)(groups, **recipe.options)}
    if recipe.scheduler == "torch":
        given["lr_scheduler"] = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 2)
    if recipe.driver == "pipeline":
        stages = deepspeed.PipelineModule([OnlyStage(recipe, model)], num_stages=1, loss_fn=lambda loss, _: loss + 0)
        engine = deepspeed.initialize(model=stages, config=config, **given)[0]
    else:
        engine = deepspeed.initialize(model=model, config=config, **given)[0]
    model.device = engine.device
    if recipe.backend:
        engine.compile(backend=recipe.backend)
    return engine


def take_step(recipe: Recipe, engine: Any, step: int) -> None:
    for number in range(step * recipe.accumulation, (step + 1) * recipe.accumulation):
        if recipe.driver in ("accelerate", "trainer"):
            last = (number + 1) % recipe.accumulation == 0
        loss = loss_of(recipe, engine.module, engine, number, engine.global_rank)
        if recipe.driver == "engine":
            engine.backward(loss)
            engine.step()
        elif recipe.driver == "loss.backward":
            (engine.scale(loss) if recipe.dtype == "float16" or recipe.autocast else loss).backward()
            engine.step()
        else:
            engine.set_gradient_accumulation_boundary(last)
            if recipe.driver == "trainer":
                engine.backward(loss / recipe.accumulation, scale_wrt_gas=False)
            else:
                engine.backward(loss)
            if last:
                engine.step()


def train(recipe: Recipe, folder: str) -> Any:
    engine = start_engine(recipe)
    for step in range(recipe.steps):
        if recipe.resume and step == recipe.steps - 2:
            engine.save_checkpoint(f"{folder}/midway")
            torch.distributed.barrier()
            # From other weights, so that only the checkpoint can set them right.
            engine = start_engine(recipe, seed=1)
            engine.load_checkpoint(f"{folder}/midway")
        if recipe.driver == "pipeline":
            numbers = torch.arange(step * recipe.accumulation, (step + 1) * recipe.accumulation)[:, None]
            engine.train_batch(zip(numbers, numbers))
        else:
            take_step(recipe, engine, step)
    return engine
