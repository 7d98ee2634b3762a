"""Models whose prediction is a logistic function of counts or ratings: PFA, AFM, Best-LR, DAS3H and Elo."""
