"""Generated tables and handlers, run with a plain transaction per event and through the engine.

The engine may apply different aggregates in any order. So every step either keeps to its own aggregate's rows or
changes shared rows commutatively, and one reference run then stands for every permitted order. The few that are
marked `is_order_dependent` do neither, and run only without concurrency.
"""
