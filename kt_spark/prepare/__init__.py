"""The prepare stage: a log's rows in, the files of `responses/` out.

`examine` drives steps 1 to 5, and writes nothing. From step 2 on, a task holds a block: all the rows of some students.
`number_opportunities.number_block` takes one block through steps 2 to 5.

    1. check_rows             judge each row alone; those that stay become `rows.Rows`, and are shuffled by student
    2. order_rows             put each student's rows in the order of practice
    3. merge_responses        join the rows that are one response with several skills
    4. find_copies            find answers that an export wrote more than once
    5. number_opportunities   drop retries and copies, and number what is left
    6. draw_samples           choose each fold's training students
    7. write                  write the responses, the `training_files`, and any rows that were set aside

Each task also gathers `evidence/` about the log, and takes a `census` of its responses, students and items. From all
of that the driver makes its `decisions`, works out the `folds`, and raises any `objections` before step 6.
A split by a column first finds its `clusters`. Each further repeat starts from stored responses, with `other_folds`.
"""
