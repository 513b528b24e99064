# Does Bayesian search find faster models than evolutionary search, in fewer trials?
# Each point runs every strategy on one machine. The same command resumes, and --scheduler spreads the points out.
notebook: tuning
grid:
  model: [mobilenetv2, bert]
  seed: [0, 1, 2]
space: stock
threads: 1
trials: 1000
strategies: [bayesian, evolutionary, droplet, random]
peers: [onnxruntime]
