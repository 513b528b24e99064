max_loss: 0.02
trials: 12
