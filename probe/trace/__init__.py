"""Watchers that write a run's trace: what it started from, was given and did, in a form that no layout changes."""
