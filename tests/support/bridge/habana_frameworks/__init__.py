"""A stand-in for Habana's bridge, under which CPU tensors pass for a Gaudi's. It computes nothing as one does."""
