"""Each module is one consumer under test, run as a process of its own. Some run on Python 3.13."""
