"""A module workload: its model and data, and the same training in plain torch."""
