"""What `upgrade` and `parity` are asked to run: their sides, the script after --, the stages and the ranks."""
