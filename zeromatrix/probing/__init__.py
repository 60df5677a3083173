"""Step 4: runs the probe in an environment, and turns what it wrote into results."""
