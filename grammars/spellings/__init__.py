"""Lets a model write a number, date, time or duration as its prompt spells it.

    prompt ──scan──> spellings ──conventions──> a table for each slot of the schema
                                                   │                   │
                                          the request's masks     the output's standard form

The masks admit only what the table can convert into a value that the schema allows. So bounds and
patterns hold, and a prompt with no such spelling gets the schema's own masks.
"""
