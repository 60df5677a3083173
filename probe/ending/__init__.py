"""Lets a script go on to its own evaluation and saving, and judges what it has saved."""
