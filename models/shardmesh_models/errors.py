class ModelError(Exception):
    """The model cannot be found or served. The message says why and what to do."""
