"""The grammar engines. Each is imported only when it is first used."""
