class ModelError(Exception):
    """The model cannot be found or served. The message says why and what to do."""


class NotNative(ModelError):
    """Our own decoder cannot run it, though transformers' may. The message ends a sentence."""
