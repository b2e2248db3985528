"""What `spillway plan`, `profile` and `bench` do."""
