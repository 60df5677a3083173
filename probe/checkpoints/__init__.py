"""What the `export` and `resume` checks share."""
