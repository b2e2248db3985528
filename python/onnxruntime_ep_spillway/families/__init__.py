"""One file for each family of models, which composes layers."""
