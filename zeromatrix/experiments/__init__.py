"""Every command that compares runs lists experiments. This package gets their runs, and judges them by one rule."""
