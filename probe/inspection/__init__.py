"""Looks into a script's model: what it is given, what it is trained to predict, and what its outputs depend on."""
