"""Lets Python's HTTP clients read, and discards their writes. The sandbox's tracer stops every other client."""
