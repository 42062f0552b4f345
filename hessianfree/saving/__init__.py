"""A net as plain data, which is what its file holds."""
