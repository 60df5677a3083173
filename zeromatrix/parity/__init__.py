"""Compares the user's own run with simpler ones that should be the same training. The caller makes each run."""
