"""Renders chats with a model's own template, and finds what the assistant wrote in the result."""
