"""The inputs that whole models are run on: loaded from the user's data, or generated."""
