"""What all HTTP APIs share: routes, middleware, and how bodies are received and sent."""
