"""Follows the batch through a `fit_step` of the user's own, operation by operation.

`labels.py` has the rules, `tracker.py` applies them to what a backend's reader reports, and
`step.py` says where the batch may end up.
"""
