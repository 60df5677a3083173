"""Step 6: go, no-go or could-not-tell."""
