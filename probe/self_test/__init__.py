"""The training that `zeromatrix doctor --self-test` checks. It is run as a user's script would be."""
