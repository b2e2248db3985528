"""One file for each API. Each has `read`, which turns a request's JSON into a Query and its Writer."""
