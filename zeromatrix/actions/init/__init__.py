"""The `init` command: finds a repository's training and requirements, and writes a starting matrix.yaml."""
