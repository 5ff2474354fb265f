"""`epd-proxy plan`: which layout of workers serves the most of a log's traffic in time.

`recording` reads the log, and `fit` finds what the workers' work costs. A `trial` replays the
`traffic` through the proxy's scheduler on modelled `workers`. `capacity` searches for one layout's
highest rate, `ranking` compares the layouts, and `report` gives the advice.
"""
