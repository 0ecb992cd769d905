"""The files that hold a saved model: their members, and the readers and writers of weights."""
