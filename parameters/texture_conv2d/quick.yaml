# Both layers at a quarter of their sides and channels.
shrink: 4
trials: 36
rounds: 9
