"""What each stack of matrix.yaml does otherwise."""

import os
import sys


def plant(engine):
    changes = os.environ["CHANGE"].split(",")
    assert "crash" not in changes
    if "rate" in changes:
        engine.optimizer.param_groups[0]["lr"] *= 10
    if "weights" in changes:
        engine.module.frozen.weight.data.neg_()
    if "halved" in changes:
        unscale = engine.optimizer.unscale_and_clip_grads
        engine.optimizer.unscale_and_clip_grads = lambda flats, norm: unscale([each.mul_(0.5) for each in flats], norm)


def each_step(engine):
    if "early" in os.environ["CHANGE"] and engine.global_steps == 2:
        sys.exit()
