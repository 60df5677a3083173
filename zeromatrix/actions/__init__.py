"""What the commands do. The CLI and the nox sessions are two thin fronts on these."""
