"""Keeping to the memory there is: what work costs, plans that fit, and what has to make way."""
