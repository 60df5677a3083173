"""What the orchestrator and the probe say to each other. Both import it, so it needs only Python 3.9 itself."""
