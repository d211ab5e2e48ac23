"""Comparing ranked outputs as sets of rows.

`source.py` runs the source with noise of the size of rounding on its scores. `pool.py` keeps the rows and the orders
that this gives, and `alignment.py` finds a candidate's rows among them.
"""
