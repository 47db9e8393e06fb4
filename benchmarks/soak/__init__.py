"""Clients that never retry, under random faults or for a long time without any."""
