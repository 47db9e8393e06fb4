"""A shard worker: the agent, and the ranks that it starts. Only ranks import torch."""
