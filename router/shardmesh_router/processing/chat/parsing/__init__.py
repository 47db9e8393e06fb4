"""One incremental parser for every format. It gives the same result however tokens cut the text."""
