"""The selector's weights where no labelled text says otherwise.

They were fitted over several tasks and two models at once, and rounded. Nothing here depends on an
item's position, or overrules a model that is certain, unless a fitted source is surer still.
"""

from typedraft._extraction.selector import Selector

PRIOR = Selector(
    {
        "value": {
            "model": 0.6,  # the candidate's origin
            "null": 1.4,
            "parser": 1.5,
            "neighbour": 1.0,
            "sure": 0.4,  # the log odds of the model's own tokens
            "score": 0.2,  # another candidate's log probability, less that of the model's own
            "preferred": 0.4,  # the same where it is above 0: the masks have cut the model short
            "second reading": 0.25,  # the log odds on yes
            "says null": 1.7,
            "choice": 1.0,
            "unplaced": -0.8,  # it stands nowhere in the text
            "shared": -0.5,  # another field has its place too
            "outranked": -0.6,  # and the model is surer of that one
            "cuts": -2.5,  # it is part of a number or a date
        },
        "item": {
            "model": 0.3,
            "sure": 0.25,
            "would stop": -0.15,  # how near the model has come to ending the list before it
            "nested": -0.8,  # in another item of its list, or around one
            "shared": -0.4,
            "outranked": -1.1,
        },
        "record": {
            "model": 1.3,
            "sure": 0.15,
            "second reading": 0.55,
            "would stop": -0.9,
            "overrun": -3.0,
            "echoes": -2.0,  # all its places are those of an earlier record
            "outranked": -2.4,  # the share of its members that are
        },
        "tagged value": {
            "model": 2.9,
            "tagger": 3.3,
            "null": 0.8,
            "parser": 1.9,
            "neighbour": 1.7,
            "tag": 0.7,  # the tagger's log odds
            "sure": 0.16,
            "score": 0.17,
            "says null": -1.6,
            "cuts": -0.4,
            "far": -1.5,  # the log of the lines between it and its record
        },
        "tagged item": {
            "model": 2.0,
            "tagger": -1.3,
            "tag": 0.5,
            "sure": 0.08,
            "beaten": -0.27,  # by how much a tagger prefers an item that overlaps it
            "would stop": -0.2,
            "outranked": -0.7,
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
            "overrun": -0.8,
            "echoes": -1.5,
            "outranked": -0.5,
        },
        "worded": {"model": 2.5, "wording": 2.5, "fit": 1.3, "sure": 0.15, "score": 0.1},
    }
)

STUDENT = Selector(
    {
        **PRIOR.weights,
        "value": {"model": 0.3, "sure": 0.7, "null": -4.0, "parser": -4.0, "neighbour": -4.0},
        "item": {"model": 1.2, "sure": 0.5},
        "record": {"model": 2.0, "sure": 0.5},
        "tagged item": {"model": 2.0, "sure": 0.5, "tag": 0.2, "tagger": -1.5},
        "tagged record": {"model": 2.0, "sure": 0.5, "tag": 0.1, "tagger": -3.0, "first tag": 0.1},
    }
)
"""For a model that has learnt the task. It is trusted, but is surer than it should be."""
