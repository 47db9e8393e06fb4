"""The bodies and replies of OpenAI's completions and chat completions."""
