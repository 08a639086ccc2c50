"""What `cuflash bench` runs.

A suite (`_suites`) is a list of cases (`_cases`). `_measure` checks each of a case's contenders
against float64 (`_check`), times those that are right (`_timing`) and gives a record. `_report` and
`_plot` read only records, so they need no GPU. The other modules make cases.
"""
