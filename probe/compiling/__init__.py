"""What torch.compile did: its graphs, and where it broke them."""
