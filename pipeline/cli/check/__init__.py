"""`headrace check`: a small real pipeline through each path that this machine has."""
