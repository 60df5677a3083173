"""The rules that say go, no-go or could-not-tell."""
