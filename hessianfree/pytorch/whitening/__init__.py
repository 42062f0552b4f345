"""Steps along whitened gradients, for batches that keep changing."""
