trials: 32
rounds: 8
