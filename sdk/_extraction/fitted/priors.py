"""The selector's weights before it has been fitted to a user's examples.

Where no source has been fitted to them, the model's own value always wins. The other weights set a
fitted source against the model, and were fitted over several tasks and two models at once.
"""

from typedraft._extraction.fitted.selector import Selector

PRIOR = Selector(
    {
        "value": {
            "model": 0.6,  # the candidate's origin
            "sure": 0.5,  # the log odds of the model's own tokens
            "null": -6.0,
        },
        "item": {"model": 1.5, "sure": 0.2},
        "record": {"model": 1.5, "sure": 0.2},
        "tagged value": {
            "model": 2.9,
            "tagger": 3.3,
            "null": 0.8,
            "parser": 1.9,
            "neighbour": 1.7,
            "tag": 0.7,  # the tagger's log odds
            "sure": 0.16,
            "score": 0.17,  # another candidate's log probability, less that of the model's own
            "says null": -1.6,
            "cuts": -0.4,  # it is part of a number or a date
            "far": -1.5,  # the log of the lines between it and its record
        },
        "tagged item": {
            "model": 2.0,
            "tagger": -1.3,
            "tag": 0.5,
            "sure": 0.08,
            "beaten": -0.27,  # by how much a tagger prefers an item that overlaps it
            "would stop": -0.2,  # how near the model has come to ending the list before it
            "outranked": -0.7,  # another field has its place, and the model is surer of that one
            "would write": 0.25,  # the score of one that the model missed, above the least
            "words": 0.6,  # the log of its length, for which both tag and score are too harsh
            "cuts": -1.2,  # into what the model wrote in another list
        },
        "tagged record": {
            "model": 2.6,
            "tagger": 0.0,
            "tag": 0.25,
            "first tag": 0.33,
            "would stop": -0.45,
            "overrun": -0.8,  # it, or one before it, has taken a single field's place
            "echoes": -1.5,  # all its places are those of an earlier record
            "outranked": -0.5,  # the share of its members that are
        },
        "worded": {"model": 2.5, "wording": 2.5, "fit": 1.3, "sure": 0.15, "score": 0.1},
    }
)

STUDENT = Selector(
    {
        **PRIOR.weights,
        "value": {"model": 0.3, "sure": 0.7, "null": -8.0},
        "item": {"model": 1.2, "sure": 0.5},
        "record": {"model": 2.0, "sure": 0.5},
        "tagged item": {"model": 2.0, "sure": 0.5, "tag": 0.2, "tagger": -1.5},
        "tagged record": {"model": 2.0, "sure": 0.5, "tag": 0.1, "tagger": -3.0, "first tag": 0.1},
    }
)
"""For a model that has learnt the task. It is trusted, but is surer than it should be."""
