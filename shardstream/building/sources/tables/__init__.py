"""CSV and TSV tables, as people save them.

Planning reads every table once. That finds the true row boundaries to cut at, and lets all the cells of a column, in
every file, decide its type.
"""
