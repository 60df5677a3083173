"""Follows a user's command, through shells and programs, to the launcher that would start its ranks."""
