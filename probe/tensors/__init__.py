"""Small views of large tensors, and the ways to bring them to the host and to every rank."""
