"""Watches a real training run from inside. What it keeps of a tensor does not grow with the tensor."""
