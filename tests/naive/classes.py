"""Classification as it is defined: the regression of each label's indicator."""

import pandas as pd

import naive


def probabilities(train, query, *, target, **options):
    """Return a column for each label, in sorted order."""
    train = train[train[target].notna()]
    shares = pd.DataFrame(
        {
            label: naive.score(
                train.assign(**{target: train[target].eq(label).astype(float)}),
                query,
                target=target,
                **options,
            ).prediction.clip(0, 1)
            for label in sorted(set(train[target]))
        }
    )
    return shares.div(shares.sum(axis=1), axis=0)
