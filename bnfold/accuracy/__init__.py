"""`compare`: the error of a lossy conversion on the user's data, at the outputs and per layer."""
