"""`nox -s releases` writes docs/releases.md: each fault of the features suite, with the releases that have it."""
