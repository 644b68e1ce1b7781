"""The side that runs the first layers: the hook, the layer, and their connection."""
