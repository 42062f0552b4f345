"""The Jacobian and the Gauss-Newton matrix of a problem, whole or in parts."""
