"""Models whose prediction is a logistic function of counts or ratings: PFA, Best-LR and Elo."""
