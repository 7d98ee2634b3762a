# The fitting that Zhang, Das, Baker and Scruggs (EDM 2021) used, in place of the fast defaults.
#
#   coldstart run skill_builder_data.csv --config conf/paper.yaml --out runs/paper

models: [bkt, pfa, dkvmn]

bkt:
  search: grid            # All 8,820,900 points of the 0.01 grid.

pfa:
  solver: basin_hopping

dkvmn:
  optimizer: sgd          # Momentum 0.9, a clipped gradient, and a rate that falls every 20 epochs.
  learning_rate: 0.05
  batch_size: 32
  epochs: 100
  patience: 100           # Every epoch is run, and the best on validation students is kept.
