"""A user's callables as one function of the weights, and what its graph tells."""
