"""Step 1: matrix.yaml and the files that it names, read and validated."""
