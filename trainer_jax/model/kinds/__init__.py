"""The forward pass of each kind of token mixer, and of each kind of MLP."""
