"""Keeps a run from the user's files, whichever code or process of it writes. docs/scripts.md says what a user sees."""
