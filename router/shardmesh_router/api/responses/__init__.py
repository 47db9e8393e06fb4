"""OpenAI's Responses API, as an adapter over the router's request."""
