"""The Gauss-Newton matrix G of an objective, in the forms that optimizers and statistics need."""
