"""The side that runs the rest of the network, in PyTorch or in Keras."""
