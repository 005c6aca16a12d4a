"""`gemsattn run` starts a command and enables gemsattn in every Python process under it.

`command` puts `startup/sitecustomize.py` on PYTHONPATH and the `settings` into the environment, and `child` runs the
command, with `relay` for its signals. Each process that imports torch then calls `process`, which keeps its `counts`
in a folder where `command` sums them.
"""
