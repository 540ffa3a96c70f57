"""Taggers, as adapters of versions 1 and 2 have them."""

from typedraft._extraction.fitted.sources import FittedSources
from typedraft._extraction.fitting import as_example
from typedraft.grammars.schema.document import SchemaDocument


def fit_taggers(schema, rows):
    return dict(
        FittedSources.fit([as_example(SchemaDocument(schema), row) for row in rows]).taggers
    )
