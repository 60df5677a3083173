"""What OLD hands to NEW in an upgrade: the weights to start from, and a checkpoint to resume."""
