"""The operations that a decoder is made of, once per kind of hardware."""
