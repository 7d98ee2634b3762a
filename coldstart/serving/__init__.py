"""A fitted model at work, with no Spark or Ray: `fitted_model` is what users hold.

It comes from a run (`from_run`), from a frame (`coldstart.fit`) or from a file (`model_file`). `frame_reader` reads a
frame as training read its log, `questions` reads one student's history and candidates, and `fold_rule` picks their fit.
"""
