"""Takes the model and its settings from the source of the weights, for a server that was started without MODEL."""
