"""How well the label can be told from some features by a linear model."""

import numpy as np

from pnpscale.band.metrics import plain_auc


def linear_auc(
    train: np.ndarray, train_labels: np.ndarray, held_out: np.ndarray, labels: np.ndarray
) -> float:
    # Slow to import, and most commands do without.
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, max_iter=2000))
    with threadpool_limits(1):  # threads slow so small a problem down
        model.fit(train, train_labels)
    return plain_auc(model.decision_function(held_out), labels == 1)
