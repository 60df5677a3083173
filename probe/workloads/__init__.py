"""The built-in workloads; each has the same form as a user's module."""
