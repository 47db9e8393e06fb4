"""Chooses how to split a model over devices. Pure functions over recorded facts."""
