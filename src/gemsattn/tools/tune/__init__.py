"""`gemsattn tune` finds the fastest config for each class of call, and writes the rules to a table.

`cases`, `classes` and `standard` say what is timed, and `search` and `space` which candidates are tried. `schedule`
has worker processes `benchmark` them, `selection` turns the times into rules, and `update` puts those into the table.
"""
