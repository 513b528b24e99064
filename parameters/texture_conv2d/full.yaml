# The original shapes. On a CPU driver this takes hours.
dtype: [float32, float16, float16_acc32]
trials: 1728
