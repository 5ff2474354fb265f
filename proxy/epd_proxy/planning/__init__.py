"""`epd-proxy plan`: which layout of workers serves the most of a log's traffic in time.

recording -> costs (fitted) + traffic -> trial (our scheduler, modelled workers) -> search -> report
"""
