"""Lets the device choose among kernels that compute the same thing."""
