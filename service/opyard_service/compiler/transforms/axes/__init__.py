"""The one walk of the axis rules, by which calls merge, batches are cut and arrays are sharded.

`passages` has the ways in which a batch's rows can pass through one call, `walk` follows the rows
through a program, and `pieces` writes that program again for another range of rows.
"""
