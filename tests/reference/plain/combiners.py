"""The rules that make one gradient out of each loss's, which are the rows of a matrix."""

from itertools import combinations

import torch
from torchjd import aggregation


def combine(kind, losses):
    """`losses` has a list of tensors for each loss, which count as one vector."""
    matrix = torch.stack([torch.cat([g.ravel() for g in grads]) for grads in losses])
    vector = RULES[kind](matrix) if matrix.any() else matrix[0]
    pieces = vector.split([g.numel() for g in losses[0]])
    return [piece.view_as(g) for piece, g in zip(pieces, losses[0], strict=True)]


def upgrad(matrix):
    # TorchJD takes a very short gradient for zero, and the rule is the same at any scale.
    return aggregation.UPGrad()(matrix / matrix.norm()) * matrix.norm()


def pcgrad(matrix):
    def projected(g, other):
        return g - (g @ other) / (other @ other) * other if g @ other < 0 else g

    first, second = matrix
    return projected(first, second) + projected(second, first)


def mgda(matrix):
    """Tries every face of the convex hull, since TorchJD's iteration stops short."""
    candidates = list(matrix)
    for count in range(2, len(matrix) + 1):
        for corner, *others in combinations(matrix, count):
            edges = torch.stack(others) - corner
            shares = torch.linalg.pinv(edges.T) @ -corner
            if shares.min() >= 0 and shares.sum() <= 1:
                candidates.append(corner + shares @ edges)
    return min(candidates, key=torch.norm)


def unit_length(matrix):
    """Later losses count for more, so that their order matters."""
    return sum(0.2 * (i + 1) * g / (g @ g + 0.01).sqrt() for i, g in enumerate(matrix))


RULES = {"upgrad": upgrad, "pcgrad": pcgrad, "mgda": mgda, "unit_length": unit_length}
