"""The CI job matrix, and each provider's file that runs it."""
