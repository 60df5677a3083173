"""One small training, under DeepSpeed and in plain torch.

The stand-alone scripts are cut from this source by `features/script.py`. So these modules import only each other, the
standard library, torch and DeepSpeed, their top-level names are unique, and the recipe is always called `recipe`.
"""
