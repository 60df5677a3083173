"""Takes the ranks' command line from each launcher, before that starts a process or reaches another host."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any, Callable

from zeromatrix.protocol.launching import LEASED, LOCAL_RANK

from ..base.patching import when_imported, wrap, wrap_required
from ..frameworks import fabric, lightning
from ..sandbox.guards import Guards
from .following import Follower

ELSEWHERE = ("sagemaker_launcher", "tpu_launcher", "tpu_pod_launcher")
RAY_TRAIN = (
    "the script trains with Ray Train, whose workers can't be followed; start the function that it gives TorchTrainer "
    "from a script of its own, under torchrun"
)


def follow(follower: Follower, guards: Guards, is_wanted: Callable[[], bool]) -> None:
    def replace(owner: Any, name: str, taking: Callable[..., Any]) -> None:
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_wanted():
                return original(*args, **kwargs)
            with guards.fitting(name):
                return taking(*args, **kwargs)

        wrap_required(owner, name, call)

    def torch_launcher(module: Any) -> None:
        replace(module, "launch_agent", lambda *args, **kwargs: _torchrun(follower, *args, **kwargs))

    def torchrun(module: Any) -> None:
        replace(module, "determine_local_world_size", lambda count: int(count) if str(count).isdigit() else 0)

    def deepspeed(module: Any) -> None:
        replace(module, "main", lambda args=None: _deepspeed(follower, module, module.parse_args(args)))

    def validating(validate: Any, options: Any) -> Any:
        """Where nothing names a number, it counts the devices, of which it sees only the leased ones."""
        stated = options.num_processes
        _, defaults, *_ = validated = validate(options)
        follower.takes_all_devices = stated is None and getattr(defaults, "num_processes", None) in (None, -1)
        return validated

    def accelerate(module: Any) -> None:
        wrap(module, "_validate_launch_command", validating)
        # It would connect to whichever job has its usual port. The ranks get another port anyway.
        wrap(sys.modules.get("accelerate.utils.launch"), "is_port_in_use", lambda *_, **__: False)
        replace(module, "simple_launcher", lambda options: _accelerate(follower, module, options))
        for name in filter(vars(module).get, ELSEWHERE):
            replace(module, name, lambda *_: follower.stop("`accelerate launch` would train on SageMaker or a TPU"))

    for name, patch in (
        ("torch.distributed.launcher.api", torch_launcher),
        ("torch.distributed.run", torchrun),
        ("deepspeed.launcher.runner", deepspeed),
        ("accelerate.commands.launch", accelerate),
    ):
        guards.on_import(name, patch, required=False)


def follow_lightning(follower: Follower, is_wanted: Callable[[int], bool]) -> None:
    """Its Trainer, or Fabric, would start the script again for each further device."""

    def starting(start: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(start).bind_partial(trainer, *args, **kwargs).arguments
        ranks = _device_count(given.get("devices", "auto")) * int(given.get("num_nodes", 1))
        if is_wanted(ranks):
            follower.trains_itself("Lightning", ranks)
        start(trainer, *args, **kwargs)

    for package in lightning.PACKAGES:
        when_imported(package, lambda module: wrap(module.Trainer, "__init__", starting))
    for package in fabric.PACKAGES:
        when_imported(package, lambda module: wrap(module.Fabric, "__init__", starting))


def refuse_ray_train(stop: Callable[[str], Any]) -> None:
    """Before it starts a cluster, whose workers no launcher's command line stands for."""

    def stopping(start: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stop(RAY_TRAIN) if "ray.train" in sys.modules else start(*args, **kwargs)

    when_imported("ray", lambda ray: wrap(ray, "init", stopping))
    when_imported("ray.train.torch", lambda module: wrap(module.TorchTrainer, "fit", stopping))


def _device_count(devices: Any) -> int:
    if isinstance(devices, str) and "," in devices:
        devices = list(filter(str.strip, devices.split(",")))
    if not isinstance(devices, (str, int)):
        return len(devices or ())
    return int(devices) if str(devices).isdigit() else 0


def _without_python(program: str, arguments: list[str], ranks: int, variables: dict[str, str]) -> None:
    """Each rank would be a shell script or the like, so one of them is followed on."""
    place = {"RANK": "0", "LOCAL_RANK": "0", **({"WORLD_SIZE": str(ranks)} if ranks else {})}
    words = [word.replace(LOCAL_RANK, "0") for word in arguments]
    os.execvpe(program, [program, *words], {**variables, **place})


def _torchrun(follower: Follower, config: Any, entrypoint: Any, args: list[Any], *_: Any, **__: Any) -> None:
    ranks = config.nproc_per_node * config.max_nodes
    if isinstance(entrypoint, str) and not Path(entrypoint).name.startswith("python"):
        _without_python(entrypoint, args, ranks, dict(os.environ))
    follower.launches("accelerate launch" if "ACCELERATE_MIXED_PRECISION" in os.environ else "torchrun", args, ranks)


def _deepspeed(follower: Follower, runner: Any, options: Any) -> None:
    if options.autotuning:
        follower.stop("`deepspeed --autotuning` chooses a config by itself; give the script the one that it has found")
    hosts = runner.fetch_hostfile(options.hostfile)
    ranks, variables = _deepspeed_ranks(runner, options, hosts), dict(os.environ)
    for folder in ("~", ".") if hosts else ():  # it passes these to other hosts alone
        with contextlib.suppress(OSError):
            lines = Path(folder, os.environ.get("DS_ENV_FILE", ".deepspeed_env")).expanduser().read_text().splitlines()
            variables.update(line.strip().partition("=")[::2] for line in lines if "=" in line and line[0] != "#")
    arguments = [*([] if options.no_local_rank else [f"--local_rank={LOCAL_RANK}"]), *options.user_args]
    if options.no_python:
        _without_python(options.user_script, arguments, ranks, variables)
    script = ["-m", options.user_script] if options.module else [options.user_script]
    follower.launches("deepspeed", [*script, *arguments], ranks, variables)


def _deepspeed_ranks(runner: Any, options: Any, hosts: dict[str, int] | None) -> int:
    if hosts:
        slots = list(runner.parse_inclusion_exclusion(hosts, options.include, options.exclude).values())
        slots = slots[: options.num_nodes] if options.num_nodes > 0 else slots
        return sum(options.num_gpus if options.num_gpus > 0 else len(each) for each in slots)
    if options.num_gpus > 0:
        return options.num_gpus * max(options.num_nodes, 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    named = options.include.partition(":")[2] or ("" if visible == os.environ.get(LEASED) else visible)
    return len(list(filter(None, named.split(","))))


def _accelerate(follower: Follower, launch: Any, options: Any) -> None:
    """It starts one process where it finds no GPU. Its other launchers end in torchrun or deepspeed."""
    command, variables = launch.prepare_simple_launcher_cmd_env(options)
    ranks = options.num_processes if (options.num_processes or 0) > 1 else 0
    if options.no_python:
        _without_python(command[0], command[1:], ranks, variables)
    follower.launches("accelerate launch", command[1:], ranks, variables)
