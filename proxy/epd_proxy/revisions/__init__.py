"""Which weights and media options each worker runs, and so which workers may share a request.

An embedding or a KV cache is right only for the weights that made it. `survey.py` sorts a fleet's
workers into revisions, with the calls in `probe.py` and the rules in `answers.py` and `signals.py`.
"""
