"""The CI job matrix, and the GitHub Actions workflow that runs it."""
