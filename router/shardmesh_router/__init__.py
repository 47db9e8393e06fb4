"""The router: text in and out for clients, token ids to and from the scheduler."""
