"""Runs a user's own script, without letting it touch their real work."""
