"""`Checkpoints`: saving a training job's state and resuming from it.

It is made of three parts that also work on their own. `state` turns live objects into data and back, `store` saves,
finds and prunes that data by step, and `preemption` holds signals until a step has ended.
"""
