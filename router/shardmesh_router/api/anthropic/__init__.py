"""Anthropic's Messages API, as an adapter over the router's request."""
