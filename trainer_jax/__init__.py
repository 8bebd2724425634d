"""Learning: the model, its sharding, the loss and the step. Needs the `trainer` extra, except for `settings`."""
