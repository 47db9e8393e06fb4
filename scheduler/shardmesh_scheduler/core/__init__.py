"""Planning steps. Synchronous, free of I/O, and it sees only integers."""
