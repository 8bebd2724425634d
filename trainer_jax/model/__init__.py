"""The model: its weights, the loop over its layers, its head and its pipeline stages."""
