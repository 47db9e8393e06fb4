"""Changes the layout of a running cell, as devices come and go."""
