"""Runs the probe in an environment, and follows it to its end."""
