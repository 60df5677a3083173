"""All that the probe knows of torch's own engines: DDP, FSDP2, and an optimizer with no wrapper."""
