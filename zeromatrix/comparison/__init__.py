"""Are two runs the same training, and if not, where do they first differ? Pure functions of stored results."""
