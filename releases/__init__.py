"""`nox -s releases` measures the catalogue of known faults, and writes docs/releases.md from it."""
