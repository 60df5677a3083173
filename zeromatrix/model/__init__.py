"""The records and the accelerators: what zeromatrix is about, apart from how it works."""
