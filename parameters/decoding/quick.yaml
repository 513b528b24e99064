# A small model with random weights, so nothing is downloaded.
model: miniature
sequence_length: 64
contexts: [1, 64]
tokens: 16
text_tokens: 128
rounds: 9
