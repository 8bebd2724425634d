"""Runs each token through its chosen experts, on the devices that hold them."""
