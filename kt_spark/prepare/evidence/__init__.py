"""What tasks find out about a log as they read it. Each kind of evidence adds up, from tasks to the whole log.

tally          what a task reports: an account for each system, the clues, and the first row of each kind of fault
account        how many of a system's rows were kept, and how many were dropped for each reason
clues          signs of how the log was written, such as whether its files list the newest first
spellings      ids that differ only in case or leading zeros
settle_times   from the clues to the way in which the log writes its times
"""
