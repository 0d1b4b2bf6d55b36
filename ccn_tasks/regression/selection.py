"""Forward selection by least squares."""

import numpy as np

RIDGE = 1e-6  # the inputs may be much alike, and must not cancel with huge weights


def choose(inputs: np.ndarray, targets: np.ndarray, free: int, allowed: float) -> tuple[list[int], np.ndarray]:
    """Take the first `free` inputs, and then the best, until the targets' mean squares left sum to `allowed`.

    The rows are the last axis. Returns the chosen inputs, and the matrix that makes them orthonormal.
    """
    size = np.sqrt(np.mean(inputs**2, 1)).clip(1)  # an input that is next to nothing stays so
    inputs = inputs / size[:, None]
    gram = inputs @ inputs.T / inputs.shape[1] + RIDGE * np.eye(len(inputs))
    rest, reach = gram.copy(), inputs @ targets.T / inputs.shape[1]
    left, chosen = float(np.mean(targets**2, 1).sum()), list[int]()
    while len(chosen) < free or (left > allowed and len(chosen) < len(inputs)):
        gains = (reach**2).sum(1) / rest.diagonal().clip(RIDGE)
        gains[chosen] = -1
        chosen.append(at := len(chosen) if len(chosen) < free else int(gains.argmax()))
        left -= gains[at]
        along = rest[at] / rest[at, at]
        reach -= np.outer(along, reach[at])
        rest -= np.outer(along, rest[at])
    return chosen, np.linalg.inv(np.linalg.cholesky(gram[np.ix_(chosen, chosen)])) / size[chosen]
