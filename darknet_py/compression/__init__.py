"""`shrink`: channel pruning, with distillation from the original model."""
