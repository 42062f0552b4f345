"""Steps that solve with a curvature matrix, and are checked against the loss."""
