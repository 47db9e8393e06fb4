"""Speed and memory, as ratios to a peer or a ceiling in the same run."""
