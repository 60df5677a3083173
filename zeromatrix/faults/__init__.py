"""The catalogue of known faults, and which of them a training meets on given releases."""
