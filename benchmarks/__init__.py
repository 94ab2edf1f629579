"""The benchmarks. `python -m benchmarks --help` says how to run them.

subjects  one file for each table: its rows, and who competes in them
models    the networks and layers that several subjects, and some tests, share
harness   checks, measures and publishes any subject
results   the published figures, one file for each subject and machine
"""
