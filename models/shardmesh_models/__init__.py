"""Model families as data, checkpoint files, and the arithmetic of splits. No torch."""
