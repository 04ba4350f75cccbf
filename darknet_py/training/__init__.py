"""Training. Read train.py, trainer.py, tasks.py and optim.py, in that order.

To add an augmentation, see augment/. To add a learning-rate policy, see optim.py. To add a stopping
rule, see callbacks.py. The holdout split is chosen in datasets/holdout.py.
"""
