"""The evaluate stage: `predictions` in, the tables of results out.

A unit is a set of responses, such as one skill's. A stratum is a unit within a range of opportunities. An estimate is
one metric of one model, on a stratum or on a mean of strata. `result_tables` is the entry point, and `between_runs` is
its counterpart for comparing two runs. Both choose their estimates in `reported`, and `estimator` drives the steps:

    1. units        find the units, and sample the predictions
    2. line_up      read blocks of students, with the models' predictions side by side
    3. buckets      shuffle into slices of predictions that are small enough to sort
    4. rank         sort each slice, which gives every estimate's value, and send each row's place back to its block
    5. influences   sum how far each student moves each estimate
    6. estimates    values and standard errors; `intervals` turns them into 95% intervals

Where the models' files do not match row for row, `unmatched` does step 2 by a shuffle. `spans` sorts opportunities into
ranges, and `metrics` has the formulas. `summaries` makes the tables that need no ranking (`curves`, calibration,
shares of the gap, and mastery). `repeats` takes means over cross-validations. `claims` then gives the differences their
p-values, and decides where two models are equivalent, and `across_systems` pools the systems.
"""
