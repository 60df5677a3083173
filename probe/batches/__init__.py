"""Records a run's batches, and gives them to another run in other groups. That needs no help from the script."""
