"""Run folders, and their merge into one matrix."""
