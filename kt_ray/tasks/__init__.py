"""What Ray runs, in two steps.

    1. fit       `plan` cuts a model's fits into tasks. Each reads its `training_rows`, and ends by `saving`.
    2. predict   each task takes one file of `responses`, and writes the matching file of each model's `predictions`.

`states` takes the place of step 2 for `coldstart mastery`, and `look` checks that every node sees the run's files.
`task` is what the engine needs to know of any of them.
"""
