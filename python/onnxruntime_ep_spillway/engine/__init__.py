"""Runs many sequences together: the runner, the caches, the scheduler, sampling and drafts."""
