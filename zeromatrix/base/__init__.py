"""Parts that every step uses."""
