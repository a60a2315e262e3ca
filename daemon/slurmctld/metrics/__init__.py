"""The OpenMetrics endpoints. Nothing here is imported until they are switched on.

endpoints         what each path answers
pages             which gauges each page has
job_gauges        the gauges of a set of jobs
node_gauges       the gauges of a node, and of a set of nodes
scheduler_gauges  the figures of sdiag
exposition        the text format
"""
