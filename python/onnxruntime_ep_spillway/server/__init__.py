"""The HTTP server.

Each file in `apis` turns one API into a Query, and the model's events back into that API.
"""
