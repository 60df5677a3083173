"""`zeromatrix upgrade`: from two stacks to a verdict, the culprit and the newest pins that are go."""
