"""Influence functions, the Fisher matrix's diagonal, and products with the Hessian."""
