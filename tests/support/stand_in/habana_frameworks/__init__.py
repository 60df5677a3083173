"""The stand-in device, under the name by which zeromatrix, DeepSpeed and accelerate look for a Gaudi."""
