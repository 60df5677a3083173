"""Holds the user's own run against plainer ones that should be the same training. The caller makes each run."""
