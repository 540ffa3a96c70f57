"""From a schema, regex or grammar to token bitmasks, behind one interface."""
