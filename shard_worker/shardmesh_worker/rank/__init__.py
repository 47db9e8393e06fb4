"""A rank: one process that holds one slice of the model on one device."""
