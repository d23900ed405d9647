"""Extra ways to train a router: the MAE loss, and distillation from a teacher."""
