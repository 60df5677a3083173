"""All that the probe knows of DeepSpeed. Only `adapter` can be imported before DeepSpeed is."""
