"""On which stacks does DeepSpeed ZeRO with torch.compile work, how well, and is an upgrade safe?"""

__version__ = "0.1.0"
