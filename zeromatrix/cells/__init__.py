"""A matrix expanded into its sessions and tasks, and what each row depends on."""
