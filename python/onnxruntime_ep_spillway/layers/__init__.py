"""The parts of a model. None knows which family it serves."""
