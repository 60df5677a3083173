"""All that is derived from the merge: tables, pages, badges and the terminal."""
