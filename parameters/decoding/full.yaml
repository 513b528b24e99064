contexts: [1, 128, 512, 2048]
