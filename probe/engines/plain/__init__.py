"""A module with a plain torch optimizer, on one rank or with its gradients averaged over several."""
