"""What languages call months, weekdays, halves of the day and units of time, from Babel's CLDR."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import regex
from babel import Locale

LANGUAGES = (
    *("en", "de", "fr", "es", "it", "pt", "nl", "sv", "da", "nb", "fi", "pl", "cs", "sk", "hu"),
    *("ro", "hr", "sl", "lt", "lv", "et", "ca", "el", "bg", "ru", "uk", "tr", "id", "ms", "vi"),
    *("hi", "bn", "th", "ar", "he", "zh", "ja", "ko"),
)
"""These are read with no `locale`. Each takes some milliseconds to load."""
WORD = r"\p{L}[\p{L}\p{M}]*"
UNITS = ("minute", "hour", "second", "day", "week", "month", "year")
"""Where two share a name, such as m, the first has it."""


def key(name: str) -> str:
    return re.sub(r"[\s.׳॰]", "", name).casefold()


class Names:
    """Each table is by `key`."""

    def __init__(self, own: str | None) -> None:
        self._own = own
        self._languages = [*filter(None, [own]), *LANGUAGES]

    @cached_property
    def months(self) -> dict[str, list[tuple[int, str]]]:
        """Each number with a language. Listopad is November in Poland, and October in Croatia."""
        found: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for language, locale in self._locales():
            for number, name in _in_any_width(locale.months):
                name = regex.sub(r"^(de |d’)", "", name)
                if language == self._own or self._own not in found[key(name)].values():
                    found[key(name)].setdefault(number, language)
        found["sept"].setdefault(9, "en")
        return {name: [*numbers.items()] for name, numbers in found.items()}

    @cached_property
    def weekdays(self) -> set[str]:
        return {key(name) for _, each in self._locales() for _, name in _in_any_width(each.days)}

    @cached_property
    def halves(self) -> dict[str, str]:
        """Whether each is "am" or "pm". Those in plain letters, such as the Hungarian "du", are
        common words elsewhere, and so count only in their own locale."""
        return {
            key(name): half
            for language, locale in reversed([*self._locales()])
            for half, name in _in_any_width(locale.day_periods)
            if half in ("am", "pm") and (language == self._own or not name.isascii())
        }

    @cached_property
    def units(self) -> dict[str, str]:
        found: dict[str, str] = {"hrs": "hour", "mins": "minute", "secs": "second"}
        for _, locale in self._locales():
            patterns = locale._data["unit_patterns"]  # noqa: SLF001 (Babel only formats with them)
            for unit in UNITS:
                for by_plural in patterns.get(f"duration-{unit}", {}).values():
                    for pattern in by_plural.values():
                        found.setdefault(key(str(pattern).replace("{0}", "")), unit)
        return found

    def _locales(self) -> Iterator[tuple[str, Locale]]:
        return ((language, Locale.parse(language)) for language in self._languages)


def _in_any_width(names: Any) -> Iterator[tuple[Any, str]]:
    for context in ("format", "stand-alone"):
        for width in ("wide", "abbreviated"):
            yield from names[context][width].items()


@lru_cache(maxsize=16)
def names_for(locale: str | None) -> Names:
    return Names(locale)
