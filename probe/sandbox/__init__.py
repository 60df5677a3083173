"""Keeps a run from changing anything outside itself, whichever code or process of it tries. See docs/isolation.md."""
