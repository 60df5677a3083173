"""Step 5: run folders, and their merge into one matrix."""
