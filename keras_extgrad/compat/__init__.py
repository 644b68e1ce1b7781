"""What the package needs of the frameworks beyond their public names."""
