"""What hooks mean, in float64 PyTorch. Slow, and written from the manual alone.

Nothing here may import Keras or the package: an error that both share would go unnoticed.
"""
