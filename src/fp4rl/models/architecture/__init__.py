"""What a config.json says of a model, as a list of layer specifications."""
