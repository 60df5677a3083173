"""Is my training correct, is this upgrade safe, and on which stacks does it work?"""

__version__ = "0.4.0"
