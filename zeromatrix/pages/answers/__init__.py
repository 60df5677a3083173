"""The answer of `upgrade`, `compare` and `parity`: one `Report`, for the terminal, as Markdown and as a page."""
